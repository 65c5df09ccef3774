"""What sdocker does in place of NVIDIA's hooks."""

import io
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_docker.common.errors import SdockerError
from slurm_docker.devices import edits
from slurm_docker.plan import libraries, requirements

COMPAT = "/usr/local/cuda/compat"
CUDA_12_4 = "cuda>=12.4 brand=tesla,driver>=470,driver<471 brand=unknown,driver>=535,driver<536"


def hook(*words):
    return {"hookName": "createContainer", "path": "/usr/bin/nvidia-cdi-hook", "args": ["nvidia-cdi-hook", *words]}


def test_a_specs_links_libraries_and_variables(tmp_path):
    files = {
        "libcuda.so.580.1": b"\x7fELF\x02",
        "libnvidia-ml.so.580.1": b"\x7fELF\x02",
        "lib32.so.580.1": b"\x7fELF\x01",
    }
    for name, start in files.items():
        (tmp_path / name).write_bytes(start)
    (tmp_path / "libnvidia-ml.so.1").symlink_to("libnvidia-ml.so.580.1")
    links = ["--link", "libcuda.so.1::/lib/libcuda.so", "--link", "libcuda.so.580.1::/lib/libcuda.so.1"]
    found = edits.of_spec(
        [
            {
                "env": ["A=b=c"],
                "additionalGids": [44],
                "mounts": [
                    {"hostPath": f"{tmp_path}/{n}", "containerPath": f"/lib/{n}", "options": ["ro"]} for n in files
                ],
                "hooks": [hook("create-symlinks", *links), hook("update-ldcache"), {"path": "/opt/other"}],
            }
        ]
    )
    assert dict(found.links) == {
        "/lib/libcuda.so": "libcuda.so.1",
        "/lib/libcuda.so.1": "libcuda.so.580.1",
        "/lib/libnvidia-ml.so.1": "libnvidia-ml.so.580.1",
    }
    assert {*found.libraries} == {*dict(found.links), "/lib/libcuda.so.580.1", "/lib/libnvidia-ml.so.580.1"}
    assert (found.env, found.hooks) == ((("A", "b=c"),), ("create-symlinks", "update-ldcache", "/opt/other"))
    assert all(mount.read_only for mount in found.mounts)


def note(branches):
    return lambda _: [b"NVIDIA Corporation\0\0" + b'{"Format": 1, "Driver": [%s]}' % branches]


@pytest.mark.parametrize(
    ("own", "host", "notes", "is_used"),
    [
        ("580.1", "570.86.15", lambda _: [], True),
        ("570.99", "570.86.15", lambda _: [], False),
        ("570.99", "570.86.15", note(b"535, 570"), True),
        ("570.50", "570.86.15", note(b"535, 570"), False),
        ("580.1", "570.86.15", note(b"535, 550"), False),
    ],
)
def test_forward_compatibility(own, host, notes, is_used):
    paths = [f"{COMPAT}/libcuda.so.1", f"{COMPAT}/libcuda.so.{own}"]
    assert libraries.compatibility(paths, host, notes) == paths * is_used
    assert libraries.compatibility([*paths, f"{COMPAT}/libcuda.so.999.1"], host, notes) == []


def test_an_elf_files_notes_are_read():
    header = b"\x7fELF\x02\x01".ljust(40, b"\0") + struct.pack("<Q12xH2x", 64, 2)
    sections = b"".join(struct.pack("<4xI16xQQ24x", kind, 192, 4) for kind in (1, 7))
    assert [*libraries.notes(io.BytesIO(header + sections + b"notes"))] == [b"note"]


@given(st.binary(min_size=58, max_size=300))
def test_any_elf_file_is_read(data):
    assert all(len(each) <= 306 for each in libraries.notes(io.BytesIO(b"\x7fELF\x02\x01" + data)))


@pytest.mark.parametrize(
    ("env", "driver", "cuda", "outcome"),
    [
        ({}, "550.54.15", "12.4", "runs"),
        ({}, "535.1", "12.2", "runs"),
        ({}, "525.1", "12.0", "warns"),
        ({}, "510.1", "11.6", "is refused"),
        ({"NVIDIA_DISABLE_REQUIRE": "true"}, "510.1", "11.6", "runs"),
        ({"NVIDIA_REQUIRE_CUDA": ""}, "510.1", "11.6", "runs"),
    ],
)
def test_an_images_requirements(env, driver, cuda, outcome):
    try:
        seen = "warns" if requirements.check({"NVIDIA_REQUIRE_CUDA": CUDA_12_4} | env, "x", driver, cuda) else "runs"
    except SdockerError as error:
        assert "cuda>=12.4" in error.message and driver in error.message
        seen = "is refused"
    assert seen == outcome


@given(st.lists(st.sampled_from(["cuda", "driver", ">=", "<", "=", "12", ".", ",", " ", "9" * 30])).map("".join))
def test_any_requirement_is_met_warned_of_or_refused(text):
    try:
        assert len(requirements.check({"NVIDIA_REQUIRE_X": text}, "x", "570.86.15", "12.8")) <= 1
    except SdockerError as error:
        assert "requires" in error.message
