"""What this lab's Slurm, Docker and MPICH can do, and skipping the tests that need more."""

import re

from . import nodes


def has_containerd_store():
    return "containerd" in nodes.admin("node1", "docker", "info", "--format={{.DriverStatus}}")


def slurm_release():
    return nodes.admin("node1", "sinfo", "-V").split()[1]


def docker_version():
    text = nodes.admin("node1", "docker", "version", "--format={{.Server.Version}}")
    return tuple(map(int, text.split(".")[:2]))


def routes():
    """The ways for a driver to get in that this lab's Docker has."""
    return ["cdi"] * (docker_version() >= (25, 0)) + ["hook", "binds"]


def require_cdi():
    import pytest

    if "cdi" not in routes():
        pytest.skip("Docker has CDI from version 25 on")


def require_slurm(release, feature):
    import pytest

    if slurm_release() < release:
        pytest.skip(f"Slurm has {feature} from {release} on")


def has_sites_keepers():
    """Whether sdockerd starts keepers, in the extern step."""
    return slurm_release() >= "24.05"


def require_sites_keepers():
    require_slurm("24.05", "an extern step that can hold a keeper")


def require_mpich_across_nodes():
    import pytest

    if re.search(r"Version:\s+4\.0\.", nodes.admin("node1", "mpichversion")):
        pytest.skip("in the lab, MPICH 4.0 hangs in MPI_Finalize across nodes, also without containers")
