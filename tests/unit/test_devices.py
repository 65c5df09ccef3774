import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_docker.admin.gpu_comparison import compared
from slurm_docker.common.errors import SdockerError
from slurm_docker.plan import devices, libraries
from slurm_docker.plan.model import Device
from slurm_docker.slurm import controller
from slurm_docker.wire.run import RunRequest
from slurm_docker.wire.values import Gpu, Selection

GPUS = (Gpu("GPU-aa", "1", 3, drm=("/dev/dri/card1",)), Gpu("GPU-bb", "2", 0))
OTHERS = [Device(kind, f"/dev/{kind}{n}", (f"/dev/{kind}{n}",)) for kind in ("ssd", "fpga") for n in (0, 1)]
PATHS = ["/dev", "/dev/dri", "/dev/nvidia0", "/dev/nvidia1", "/dev/nvidiactl", "/dev/ssd1", "/dev/ssd", "a.b/c=all"]
RESOURCES = st.tuples(
    st.sampled_from(["gpu", "AMD_GPU", "SSD", "started", "a b"]), st.sampled_from(["0", "1", "3", "GPU-bb", "x"])
)


def choose(**fields):
    return devices.choose(RunRequest("image", **fields), Selection(GPUS, ("0", "1")), OTHERS, lambda _: 1)


@given(st.lists(st.sampled_from(PATHS), max_size=3), st.lists(RESOURCES, max_size=3))
def test_no_request_adds_a_device(paths, resources):
    with contextlib.suppress(SdockerError):
        chosen = choose(devices=tuple(paths), resources=tuple(resources))
        assert {*chosen.selection.gpus} <= {*GPUS} and {*chosen.others} <= {*OTHERS}


def test_a_device_narrows_only_its_own_kind():
    chosen = choose(devices=("/dev/nvidia0", "/dev/nvidiactl", "/dev/ssd1"))
    assert (chosen.selection.gpus, chosen.others) == (GPUS[1:], tuple(OTHERS[1:]))
    with pytest.raises(SdockerError, match="/dev/nvidia3, /dev/nvidia0"):
        choose(devices=("/dev/nvidia1",))


def test_a_jobs_shares():
    line = "     Nodes=n1 CPU_IDs=0 Mem=1 GRES=gpu:a:1(IDX:3),gpu:b:1(IDX:0),shard:2(0/4,2/4),bw(CNT:2K),ssd:2(IDX:1-2)"
    assert controller.parse_shares(line, "n1") == {
        "gpu": (2, (0, 3)),
        "shard": (2, (1,)),
        "bw": (2048, ()),
        "ssd": (2, (1, 2)),
    }


@given(st.binary(max_size=200))
def test_any_cache_is_read(data):
    assert len(libraries.parse_cache(libraries.MAGIC + data)) <= len(data) // libraries.ENTRY.size


def test_a_rebuilt_cache_has_ldconfigs_own_order(tmp_path):
    entries = libraries.parse_cache(Path("/etc/ld.so.cache").read_bytes())
    (tmp_path / "cache").write_bytes(libraries.build_cache(sorted(entries)))
    listing = subprocess.check_output(
        [shutil.which("ldconfig") or "/sbin/ldconfig", "-p", "-C", tmp_path / "cache"], text=True
    )
    assert len(entries) > 10 and [line.split()[0] for line in listing.splitlines()[1:]] == [
        entry[1] for entry in entries
    ]


def test_generic_resources_narrow_and_set_swarms_variables():
    chosen = choose(resources=(("NVIDIA-GPU", "GPU-bb"), ("ssd", "1"), ("bw", "1")))
    assert (chosen.selection.gpus, chosen.others) == (GPUS[1:], (OTHERS[0], *OTHERS[2:]))
    assert chosen.env == {
        "DOCKER_RESOURCE_NVIDIA-GPU": "GPU-bb",
        "DOCKER_RESOURCE_NVIDIA_GPU": "GPU-bb",
        "DOCKER_RESOURCE_SSD": "/dev/ssd0",
        "DOCKER_RESOURCE_BW": "1",
    }


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("a b", "1", "not a name"), ("ssd", "x", "only GPUs"), ("ssd", "3", "task's 2"), ("bw", "2", "task's 1")],
)
def test_refused_generic_resources(name, value, words):
    with pytest.raises(SdockerError, match=words):
        choose(resources=((name, value),))


@pytest.mark.parametrize(
    ("check", "native", "inside", "status"),
    [
        ("kernel", {"found": ["a"]}, {"found": ["a"]}, "ok"),
        ("kernel", {"found": ["a"]}, {"failed": "cuInit returned 100"}, "fail"),
        ("nvml", {"found": ["a"]}, {"found": ["a", "b"]}, "fail"),
        ("cuda", {"failed": "cuInit returned 3"}, {"failed": "cuInit returned 3"}, "fail"),
        ("egl", {"found": ["NVIDIA"]}, {"missing": "libEGL.so.1"}, "fail"),
        ("vulkan", {"found": []}, {"found": []}, "skip"),
    ],
)
def test_the_gpu_test_compares_the_task_with_a_container(check, native, inside, status):
    assert compared(check, native, inside).status == status
