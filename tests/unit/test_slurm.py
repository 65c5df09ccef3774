import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_docker.common import mountinfo
from slurm_docker.common.errors import SdockerError
from slurm_docker.common.units import parse_ranges
from slurm_docker.slurm import cgroups, conf, controller, gres
from slurm_docker.wire.values import Gpu

GPUS = [Gpu(f"GPU-{index}", f"0000:{index}0:00.0", minor) for index, minor in enumerate([2, 0, 3, 1])]


def test_hostlists():
    assert conf.expand("a[08-10,3]b,c,r[1-2]n[1-2]") == [
        "a08b",
        "a09b",
        "a10b",
        "a3b",
        "c",
        "r1n1",
        "r1n2",
        "r2n1",
        "r2n2",
    ]


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 5)), min_size=1))
def test_ranges_and_hostlists_agree(spans):
    text = ",".join(f"{first}-{first + more}" if more else str(first) for first, more in spans)
    numbers = [number for first, more in spans for number in range(first, first + more + 1)]
    assert list(parse_ranges(text)) == numbers
    assert conf.expand(f"n[{text}]") == [f"n{number}" for number in numbers]


def test_conf_lines():
    text = '# x=1\r\nName=gpu \\\n File = "/dev/a b" # Type=no\nInclude other.conf'
    assert conf.parse(text) == [[("name", "gpu"), ("file", "/dev/a b")], [("include", "other.conf")]]


@pytest.mark.parametrize(
    ("text", "types", "minors"),
    [
        ("AutoDetect=nvml", [], "2031"),
        ("AutoDetect=nvidia", [], "0123"),
        ("Name=gpu File=/dev/nvidia[2-3]", [], "23"),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[1-2]", [], "21"),
        ("Name=gpu Type=a File=/dev/nvidia[0-1]\nName=gpu Type=b File=/dev/nvidia[2-3]", ["b", "a"], "2301"),
    ],
)
def test_gres_order(text, types, minors):
    assert [gpu.device for gpu in gres.order([dict(line) for line in conf.parse(text)], types, GPUS)] == [
        f"/dev/nvidia{minor}" for minor in minors
    ]


JOB = """JobId=5 JobName=x
   JOB_GRES=gpu:a100:4
     Nodes=n[1-2] CPU_IDs=0-1 Mem=512 GRES=gpu:a100:2(IDX:0,2),gpu:t4:1(IDX:3),nic:1(IDX:1)
     Nodes=n3 CPU_IDs=0 Mem=256 GRES=shard:2(0/4,2/4)
     Nodes=n4 CPU_IDs=0 Mem=256 GRES=
"""


def test_scontrol():
    assert [controller.parse_scontrol(JOB, node) for node in ("n2", "n3", "n4")] == [(0, 2, 3), (1,), ()]
    with pytest.raises(SdockerError):
        controller.parse_scontrol(JOB + "   Comment=\n     Nodes=n4 CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:0)\n", "n4")


def test_cgroup_paths_come_from_the_mounts():
    mounts = mountinfo.parse(
        b"1 0 0:1 /outer /sys/fs/c\\040g rw shared:1 - cgroup none rw,cpu,cpuacct\n2 0 0:2 / /v2 rw - cgroup2 none rw\n"
    )
    found = cgroups.parse("2:cpu,cpuacct:/outer/a:b\n1:memory:/x\n0::/\n", mounts)
    assert [cgroup.directory for cgroup in found] == ["/sys/fs/c g/a:b", "/v2"]
    assert cgroups.parse("0::/../outside\n", mounts) == []


@pytest.mark.parametrize("job", ["job_12", "s5K1KKYAYG5D00"])
def test_v2_names(job):
    assert cgroups.V2.fullmatch(f"/sys/fs/cgroup/system.slice/n1_slurmstepd.scope/{job}/step_extern/user/task_special")
    assert not cgroups.V2.fullmatch(f"/sys/fs/cgroup/system.slice/slurmstepd.scope/{job}/step_0/slurm")


def test_a_users_imitation_of_an_extern_step_is_left_alone(tmp_path):
    job = tmp_path / "slurmstepd.scope/job_1"
    (job / "step_extern/user").mkdir(parents=True)
    (job / "step_extern/cgroup.procs").write_text("1\n")
    own, place = cgroups.Cgroup((), str(tmp_path), f"{job}/step_0/user/task_0"), cgroups.Place(1, "0", f"{job}/step_0")
    if os.geteuid() == 0:
        assert cgroups.of_extern_step([own], place)[0].directory == f"{job}/step_extern/user/task_sdocker"
        os.chown(job, 1, 1)
    assert cgroups.of_extern_step([own], place) == [own]


def test_deeply_nested_cgroups(tmp_path):
    paths = [tmp_path.joinpath(*"a" * depth) for depth in range(1, 1100)]
    for path in paths:
        path.mkdir()
    try:
        assert not cgroups.is_populated(str(tmp_path))
        (paths[-1] / "cgroup.procs").write_text("1\n")
        assert cgroups.is_populated(str(tmp_path))
    finally:
        subprocess.run(["rm", "-r", paths[0]], check=True)


def test_v2_limits_are_the_lowest_above_the_task(tmp_path):
    files = {
        "job/memory.max": "2000",
        "job/step/memory.max": "1000",
        "job/step/memory.swap.max": "0",
        "job/step/task/memory.max": "max",
    }
    for name, value in (files | {"job/step/cpuset.cpus.effective": "2-3", "cpuset.cpus.effective": "0-7"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    found = cgroups.allocation([cgroups.Cgroup((), str(tmp_path), f"{tmp_path}/job/step/task")], 1, "0")
    assert (found.cpus, found.memory, found.memory_and_swap) == ("2-3", 1000, 1000)


STAND_IN = """
class Job:
    load = staticmethod(lambda job: Job())
    get_resource_layout_per_node = lambda self: {}
"""


@pytest.mark.parametrize(
    ("layout", "asks_scontrol"),
    [
        (
            {"n2": {"gres": {"gpu:a100": {"indexes": "0,2"}, "gpu:t4": {"indexes": "3"}, "nic": {"indexes": "1"}}}},
            False,
        ),
        # What pyslurm 24.11.0 answers for every job, as it misreads one of Slurm's structures.
        ({}, True),
    ],
)
def test_pyslurm_gives_scontrols_answer_or_is_passed_over(tmp_path, monkeypatch, layout, asks_scontrol):
    (tmp_path / "pyslurm.py").write_text(STAND_IN.format(layout))
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\n: > {tmp_path}/asked; echo '{JOB}'")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert controller.gpu_indices(5, "n2") == (0, 2, 3)
    assert (tmp_path / "asked").exists() == asks_scontrol


@given(
    st.lists(st.sampled_from(["a", "b-", ",", "[1-3]", "[08-11]", "[2,10]", "1"]), max_size=4).map("".join), st.data()
)
def test_includes_agrees_with_expand(hostlist, data):
    names = conf.expand(hostlist)
    name = data.draw(st.sampled_from([*names, "a2", "a02", "a9", "a09", "b-10"]))
    assert conf.includes(hostlist, name) == (name in names)


def test_a_path_too_long_for_the_kernel_is_no_jobs_directory():
    path = "/sys/fs/cgroup/freezer" + "/nested" * 600 + "/slurm/uid_1/job_1/step_0"
    assert cgroups.job_directories([cgroups.Cgroup(("freezer",), "/sys/fs/cgroup/freezer", path)]) == []
