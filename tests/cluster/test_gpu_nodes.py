"""Unusual nodes: GeForce cards, a lost GPU, a broken CDI spec, and more of the driver's files."""

import contextlib
import json

import pytest
from lab import nodes, overrides

RUN = "srun --gres=gpu:1 sdocker run"
UUIDS = [f"GPU-{digit * 8}-0000-4000-8000-000000000001" for digit in "1234"]
LIST = "sdocker run lab/debian nvidia-smi --query-gpu=uuid"
COMPAT = "/usr/local/cuda/compat"


@contextlib.contextmanager
def geforce():
    # Touching the control device outdates the cached inventory, as other cards would.
    try:
        with overrides.replaced("/run/lab/gpu-brand", "5"):
            nodes.admin("node1", "touch", "/dev/nvidiactl")
            yield
    finally:
        nodes.admin("node1", "touch", "/dev/nvidiactl")


@contextlib.contextmanager
def bus():
    """Yields a function that makes the GPU at a position fall off the bus."""
    nodes.admin("node1", "/lab/gpu/bus", "show")
    try:
        yield lambda position: nodes.admin("node1", "/lab/gpu/bus", "lose", str(position))
    finally:
        nodes.admin("node1", "/lab/gpu/bus", "hide")


def image_with_libcuda_in(directory):
    script = f"mkdir -p {directory}; cd {directory}; touch libcuda.so.580.1; ln -s libcuda.so.580.1 libcuda.so.1"
    return overrides.image("test/compat", script, base="lab/debian")


def libcuda(user):
    return user.out(f"{RUN} test/compat sh -c 'ldconfig -p | grep -F libcuda.so.1'").split()[-1]


def test_libraries_that_an_image_tests_first_are_left_to_it(user):
    with image_with_libcuda_in(f"{COMPAT}/lib.real"):
        assert not libcuda(user).startswith(COMPAT)


def test_a_geforce_keeps_the_nodes_libcuda(user):
    with image_with_libcuda_in(COMPAT):
        assert libcuda(user) == f"{COMPAT}/libcuda.so.1"
        with geforce():
            assert not libcuda(user).startswith(COMPAT)


def test_conditions_on_the_brand_and_the_architecture(user):
    run = f"{RUN} -e 'NVIDIA_REQUIRE_CUDA=cuda>=13.0 brand=tesla,driver>=570,driver<571' lab/debian echo ran"
    assert user.out(run) == "ran"
    with geforce():
        user.refused(run, "cuda>=13.0", "geforce")
    user.refused(f"{RUN} -e 'NVIDIA_REQUIRE_ARCH=arch>=9.0' lab/debian true", "arch>=9.0", "8.6")


def test_a_lost_gpu_fails_only_its_own_job(user, direct, other, root):
    with bus() as lose:
        assert user.out(f"srun --gres=gpu:1 {LIST}") == UUIDS[0]
        lose(0)
        for who in (user, direct):
            who.refused(f"srun --gres=gpu:2 {LIST}", UUIDS[0], "0000:1b:00.0", "lost")
        other.start("srun --gres=gpu:1 sh -c 'echo held; sleep 600'").expect("held")
        for who in (user, direct):
            listed = json.loads(who.out("srun --gres=gpu:2 sdocker gpus --json"))["gpus"]
            assert [(gpu["slurm_index"], gpu["uuid"]) for gpu in listed] == [(1, UUIDS[1]), (2, UUIDS[2])]
        assert user.out(f"srun --gres=gpu:2 {LIST}").split() == UUIDS[1:3]
        doctor = root.run("sdocker doctor")
        assert doctor.returncode != 0 and UUIDS[0] in doctor.stdout


@pytest.mark.slow
def test_a_lost_gpu_on_a_node_without_constrain_devices(user, other):
    unconstrained = overrides.reconfigured(
        "/etc/slurm/cgroup.conf", lambda text: text.replace("Devices=yes", "Devices=no")
    )
    with unconstrained, bus() as lose:
        lose(0)
        user.refused(f"srun --gres=gpu:1 {LIST}", UUIDS[0], "lost")
        other.start("srun --gres=gpu:1 sh -c 'echo held; sleep 600'").expect("held")
        assert user.out(f"srun --gres=gpu:2 {LIST}").split() == UUIDS[1:3]


@pytest.mark.slow
def test_a_lost_gpu_with_mig_instances(user, other):
    with overrides.devices("mig", "2"), bus() as lose:
        lose(0)
        user.refused(f"srun --gres=gpu:1g.10gb:1 {LIST}", "0000:1b:00.0", "lost")
        other.start("srun --gres=gpu:1g.10gb:2 sh -c 'echo held; sleep 600'").expect("held")
        # In the lab, Slurm starts no step on the whole cards alone, but it does run a batch script.
        script = "echo $SLURM_JOB_GPUS; sdocker gpus --json"
        whole_cards = f"sbatch --quiet --wait -w node1 --gres=gpu:3 -o out --wrap '{script}' > /dev/null; cat out"
        slurms, listed = user.out(whole_cards).split("\n", 1)
        found = [(str(gpu["slurm_index"]), gpu["uuid"]) for gpu in json.loads(listed)["gpus"]]
        assert found == [(index, UUIDS[1:][int(index)]) for index in slurms.split(",")]


def test_no_index_is_guessed_if_the_lost_gpu_is_unknown(user, root):
    with overrides.replaced("/run/lab/gpu-lost", "3"):
        root.out("touch /dev/nvidiactl")
        user.refused(f"srun --gres=gpu:1 {LIST}", "NVML can't list", "lost")


def test_a_broken_cdi_spec_is_passed_over(user, root):
    with overrides.replaced("/etc/cdi/broken.yaml", "{"), overrides.route("cdi"):
        assert user.out(f"srun --gres=gpu:1 {LIST}") == UUIDS[0]
        assert "/etc/cdi/broken.yaml" in root.run("sdocker doctor").stdout


def test_binds_brings_nvvm70_vdpau_and_the_sockets(user, direct, root):
    (libcuda_file,) = nodes.path("node1", "/usr/lib").glob("*/libcuda.so.*.*")
    directory = f"/usr/lib/{libcuda_file.parent.name}"
    sockets = "/run/nvidia-fabricmanager /run/nvidia-persistenced"
    bind = "import socket; socket.socket(socket.AF_UNIX).bind('socket')"
    look = "cd /usr/local/nvidia/lib64; cat libnvidia-nvvm70.so.4 libvdpau_nvidia.so; stat -c %n:%F /run/nvidia-*/*"
    with (
        overrides.replaced(f"{directory}/libnvidia-nvvm70.so.4", "nvvm\n"),
        overrides.replaced(f"{directory}/vdpau/libvdpau_nvidia.so.570.86.15", "vdpau\n"),
        overrides.replaced("/etc/cdi/nvidia.yaml", None),
        overrides.replaced("/usr/bin/nvidia-container-runtime-hook", None),
    ):
        try:
            root.out(
                f'touch /etc/ld.so.cache; for d in {sockets}; do mkdir -m 755 $d; cd $d; python3 -c "{bind}"; done'
            )
            # The caller can't reach this one, so the container must not have it.
            root.out("chmod 700 /run/nvidia-persistenced")
            for who in (user, direct):
                seen = who.out(f"{RUN} lab/debian sh -ec '{look}'")
                assert seen.split() == ["nvvm", "vdpau", "/run/nvidia-fabricmanager/socket:socket"]
        finally:
            root.out(f"rm -rf {sockets}; touch /etc/ld.so.cache")
