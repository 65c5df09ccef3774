"""sdocker attaches the driver itself, and does the work of NVIDIA's hooks as the user."""

import json

import pytest
from lab import nodes, overrides, versions

RUN = "srun --gres=gpu:1 sdocker run"
SPEC = "/etc/cdi/nvidia.yaml"
# With a keeper, `hook` stands for `binds`.
ROUTES = pytest.mark.parametrize("route", ["cdi", pytest.param("hook", marks=pytest.mark.slow), "binds"])


def edited_spec(**changes):
    spec = json.loads(nodes.path("node1", SPEC).read_text())
    spec["containerEdits"] |= changes
    return overrides.replaced(SPEC, json.dumps(spec))


def test_a_specs_links_files_and_variables_arrive(user):
    script = (
        "echo $NVIDIA_CTK_LIBCUDA_DIR; cd $NVIDIA_CTK_LIBCUDA_DIR; realpath libcuda.so; ldconfig -p | grep -c libcuda"
    )
    script += "; cat /usr/local/nvidia/firmware/gsp.bin; grep -o 0x[0-9a-f]* /etc/nvidia/*/10-container.conf"
    directory, library, *rest = user.out(f"{RUN} lab/debian sh -ec '{script}'").split()
    assert library == f"{directory}/libcuda.so.570.86.15" and rest == ["3", "570.86.15", "0x4"]


def test_a_specs_hooks_and_groups_are_left_out(user, docker):
    versions.require_cdi()
    mark = nodes.path("node1", "/run/lab/hook-ran")
    hook = {"hookName": "createRuntime", "path": "/bin/touch", "args": ["touch", "/run/lab/hook-ran"]}
    with edited_spec(hooks=[hook]):
        assert "GPU 0" in user.out(f"{RUN} lab/debian nvidia-smi -L") and not mark.exists()
        docker.out("docker run --rm --device nvidia.com/gpu=0 lab/busybox true")
        mark.unlink()
    with edited_spec(additionalGids=[44]):
        assert json.loads(user.out(f"{RUN} --dry-run --json lab/debian"))["driver_route"] == "cdi"
        assert user.out(f"{RUN} lab/debian id -G") == "2001 3001"


@ROUTES
def test_nvidia_smi_may_be_a_script_that_calls_the_real_one(user, root, route):
    root.out("install -D /usr/bin/nvidia-smi /usr/local/nvidia/bin/nvidia-smi")
    script = '#!/bin/sh\nexec /usr/local/nvidia/bin/nvidia-smi "$@"\n'
    with overrides.replaced("/usr/bin/nvidia-smi", script, mode=0o755), overrides.route(route):
        assert "GPU 0" in user.out(f"{RUN} lab/debian nvidia-smi -L")
    root.out("rm -r /usr/local/nvidia/bin")


@ROUTES
def test_an_images_requirements_hold_by_every_route(user, route):
    with overrides.image("test/new", changes=["ENV NVIDIA_REQUIRE_CUDA=cuda>=13.0"]), overrides.route(route):
        user.refused(f"{RUN} test/new true", "cuda>=13.0", "570.86.15")
        assert user.run(f"{RUN} -e NVIDIA_DISABLE_REQUIRE=1 test/new true").returncode == 0
        assert user.run("srun sdocker run test/new true").returncode == 0
        newer = user.run(f"{RUN} -e 'NVIDIA_REQUIRE_CUDA=cuda>=12.9' test/new true")
        assert newer.returncode == 0 and "warning" in newer.stderr


def test_an_imex_channel_comes_from_the_tasks_own_mount_namespace(user, root):
    directory = "/dev/nvidia-caps-imex-channels"
    prepare = f"mount -t tmpfs -o mode=755 none {directory}; mknod -m 666 {directory}/channel7 c 1 5"
    prepare += f"; mknod -m 600 {directory}/channel3 c 1 5; cd /"
    task = "setpriv --reuid 2001 --regid 2001 --clear-groups sdocker run lab/debian"
    task += f' sh -c "head -c1 {directory}/*7 | wc -c; ls {directory}"'
    try:
        seen = root.out(f"mkdir {directory}; srun --gres=gpu:1 unshare --mount sh -ec '{prepare}; exec {task}'")
        assert seen.split() == ["1", "channel7"] and root.out(f"ls {directory}") == ""
    finally:
        root.out(f"rmdir {directory}")
