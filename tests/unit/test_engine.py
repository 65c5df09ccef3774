"""What the job's own Docker is told, and which images it is given."""

import ipaddress
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_docker.cli.managing.engine import split_compose
from slurm_docker.common.errors import SdockerError
from slurm_docker.jobengine import gpus, images, settings
from slurm_docker.plan import ids
from slurm_docker.wire.values import Gpu, Identity

GPUS = [Gpu("GPU-aa", "1", 3), Gpu("GPU-bb", "2", 0)]


def test_its_networks_avoid_the_nodes_routes_and_each_other():
    table = "Iface Destination\neth0 00000000 01 3 0 0 0 00000000\nib0 000512C6 00 1 0 0 0 00FFFFFF\n"
    (taken,) = settings.routed(table)
    chosen = settings.networks("198.18.0.0/15", [taken])
    assert taken == ipaddress.ip_network("198.18.5.0/24")
    assert not any(one.overlaps(other) for one, other in itertools.combinations([taken, *chosen], 2))


@given(st.lists(st.integers(0, 40), max_size=5))
def test_the_callers_groups_keep_their_numbers(groups):
    others = range(1000, 1030)
    maps = ids.maps(0, 0, Identity(35, 35, (), "ada", "/"), ids.IdRange(others, others))
    pairs = [(a + n, b + n) for a, b, count in ids.with_groups(maps, groups).groups for n in range(count)]
    assert len(dict(pairs)) == len(pairs) == len({outside for _, outside in pairs})
    wanted = {0: 35} | {n: 999 + n for n in range(1, 31)} | {gid: gid for gid in groups if gid not in (0, 35)}
    assert dict(pairs) == wanted


def test_gpus_by_nvidias_variables():
    for text, wanted in (("all", GPUS), ("1,GPU-a", GPUS[::-1]), ("void", []), ("", [])):
        assert gpus.chosen(GPUS, {"NVIDIA_VISIBLE_DEVICES": text}) == wanted
    assert gpus.chosen(GPUS, {"NVIDIA_VISIBLE_DEVICES": "all", "DOCKER_RESOURCE_GPU": "GPU-bb"}) == GPUS[1:]
    with pytest.raises(SdockerError, match="2 is not among"):
        gpus.chosen(GPUS, {"NVIDIA_VISIBLE_DEVICES": "2"})


def test_a_dockerfiles_bases():
    text = "ARG A=a:1\r\nARG B\r\nfrom --platform=x \\\r\n $A as one\r\nFROM ${B:-b}\nFROM one\nFROM scratch\n"
    text += "COPY --from=c /x /y\nCOPY --from=0 /x /y\nRUN --mount=type=bind,from=d,target=/d true\n"
    assert images.bases(text, {}) == ["a:1", "b", "c", "d"] and images.bases(text, {"A": "e"})[0] == "e"


@given(st.lists(st.sampled_from(["FROM ", "ARG ", "A", "=", "$", "{", "}", ":-", "\\", "\n", " AS "])).map("".join))
def test_any_dockerfile_gives_names(text):
    assert all(isinstance(name, str) for name in images.bases(text, {}))


def test_composes_command_is_found_after_its_options():
    assert split_compose(["-f", "up", "--dry-run", "--profile=a", "run", "-f"]) == (
        ["-f", "up", "--dry-run", "--profile=a"],
        "run",
    )
