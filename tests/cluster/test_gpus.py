"""A container gets exactly its task's GPUs."""

import contextlib
import json
import re

import pytest
from lab import driving, nodes, overrides, versions

# node1's, in PCI order.
UUIDS = [f"GPU-{digit * 8}-0000-4000-8000-000000000001" for digit in "1234"]
MINORS = [2, 0, 3, 1]
LOOK = "sh -c './cuda; nvidia-smi -L; ls /dev/nvidia[0-9]; true' 2>&1"
HOOK = "/usr/bin/nvidia-container-runtime-hook"


@pytest.fixture(autouse=True)
def cuda(request):
    for name in {"anyone", "user"} & set(request.fixturenames):
        request.getfixturevalue(name).program("cuda.c")


@pytest.fixture
def first_gpu_taken(other):
    other.start("srun --gres=gpu:1 sh -c 'echo held; sleep 600'").expect("held")


def holds(output, *positions):
    """CUDA, NVML and /dev all show just these."""
    return (
        re.findall(r"^GPU-\S+", output, re.M) == [UUIDS[position] for position in positions]
        and re.findall(r"UUID: ([^)]+)", output) == [UUIDS[position] for position in sorted(positions)]
        and re.findall(r"^/dev/nvidia(\d)", output, re.M) == sorted(str(MINORS[position]) for position in positions)
    )


def test_four_jobs_at_once_get_four_gpus(anyone):
    script = "sdocker run --gpus all lab/debian sh -c './cuda; nvidia-smi -L; ls /dev/nvidia[0-9]; echo end; cat'"
    jobs = []
    for position in range(4):
        jobs.append(job := anyone.start(f"srun --gres=gpu:1 {script}"))
        job.expect("end")
        assert holds(job.seen, position), job.seen


def test_control_plain_docker_sees_all_four(docker):
    assert docker.out("srun --gres=gpu:1 docker run --rm --gpus all lab/debian nvidia-smi -L").count("GPU-") == 4


@pytest.mark.parametrize("route", ["cdi", "hook", "binds"])
def test_each_route_brings_the_driver(anyone, first_gpu_taken, route):
    if route == "cdi":
        versions.require_cdi()
    with contextlib.ExitStack() as node:
        if route != "cdi":
            node.enter_context(overrides.replaced("/etc/cdi/nvidia.yaml", None))
        if route == "binds":
            node.enter_context(overrides.replaced(HOOK, None))
        plan = json.loads(anyone.out("srun --gres=gpu:2 sdocker run --dry-run --json lab/debian"))
        assert plan["driver_route"] == ("binds" if route == "hook" and anyone.mode != "direct" else route)
        assert holds(anyone.out(f"srun --gres=gpu:2 sdocker run lab/debian {LOOK}"), 1, 2)


def test_stale_cdi_spec_is_passed_over(user, docker):
    versions.require_cdi()
    spec = nodes.path("node1", "/etc/cdi/nvidia.yaml").read_text()
    stale = spec.replace(UUIDS[0], "x").replace(UUIDS[1], UUIDS[0]).replace('"x"', f'"{UUIDS[1]}"')
    with overrides.replaced("/etc/cdi/nvidia.yaml", stale):
        control = f"docker run --rm --device nvidia.com/gpu={UUIDS[0]} lab/debian nvidia-smi -L"
        driving.until(lambda: UUIDS[1] in docker.run(control).stdout, "Docker to obey the stale spec")
        assert holds(user.out(f"srun --gres=gpu:1 sdocker run lab/debian {LOOK}"), 0)
        with overrides.policy('[gpus]\nroute = "cdi"'):
            user.refused("srun --gres=gpu:1 sdocker run lab/debian true", "stale")


def test_gpus_per_task_gives_each_rank_its_own(anyone):
    lines = anyone.out("srun -n3 --gpus-per-task=1 sdocker run lab/debian sh -c 'echo $SLURM_PROCID $(./cuda)'")
    assert sorted(lines.splitlines()) == [f"{rank} {UUIDS[rank]}" for rank in range(3)]


def test_steps_take_part_of_a_job(anyone):
    step = (
        "srun --exact -n1 --mem=100 --gres=gpu:1 sdocker run lab/debian sh -c './cuda; "
        "touch $0; until [ -e $1 ]; do sleep .1; done'"
    )
    anyone.write("steps", f"{step} a b & {step} b a; wait")
    assert sorted(anyone.out("salloc -n2 --gres=gpu:3 bash steps").split()) == UUIDS[:2]


def test_no_gpu_allocated_means_none(anyone):
    widen = "-e NVIDIA_VISIBLE_DEVICES=all --gpus all"
    assert holds(anyone.out(f"srun sdocker run {widen} lab/debian {LOOK}"))
    assert holds(anyone.out(f"salloc --gres=gpu:2 srun --gres=none sdocker run lab/debian {LOOK}"))
    assert holds(anyone.out(f"srun env CUDA_VISIBLE_DEVICES=0 SLURM_JOB_GPUS=0 sdocker run lab/debian {LOOK}"))


@pytest.mark.parametrize("anyone", ["site", "direct"], indirect=True)
def test_every_gpus_form_means_of_my_allocation(anyone, first_gpu_taken):
    forms = {
        "all": (1, 2),
        "2": (1, 2),
        "1": (1,),
        "count=0": (),
        "device=0,1": (1, 2),
        """'"device=1,0"'""": (2, 1),
        "device=1": (2,),
        "device=$CUDA_VISIBLE_DEVICES": (1, 2),
        "device=$SLURM_STEP_GPUS": (1, 2),
        f"device={UUIDS[2]}": (2,),
        """'all,"capabilities=compute,utility"'""": (1, 2),
    }
    anyone.write("forms", "\n".join(f"sdocker run --gpus {form} lab/debian {LOOK}; echo ==" for form in forms))
    outputs = anyone.out("srun --gres=gpu:2 bash forms").split("==")
    for (form, positions), output in zip(forms.items(), outputs, strict=False):
        assert holds(output, *positions), (form, output)
    assert len(outputs) == len(forms) + 1
    anyone.refused("srun --gres=gpu:2 sdocker run --gpus 3 lab/debian true", "--gres=gpu:3")
    anyone.refused(f"srun --gres=gpu:2 sdocker run --gpus device={UUIDS[0]} lab/debian true", UUIDS[0])


def test_edited_variables_narrow_but_never_widen(anyone):
    cases = [
        ("CUDA_VISIBLE_DEVICES=1", "", (1,)),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 SLURM_STEP_GPUS=0,1,2,3", "", (0, 1)),
        ("-u CUDA_VISIBLE_DEVICES", "", (0, 1)),
        ("CUDA_VISIBLE_DEVICES=", "", ()),
        ("", "-e NVIDIA_VISIBLE_DEVICES=all -e CUDA_VISIBLE_DEVICES=0,1,2,3", (0, 1)),
    ]
    lines = [f"env {change} sdocker run {flags} lab/debian {LOOK}" for change, flags, _ in cases]
    anyone.write("cases", "\necho ==\n".join(lines))
    outputs = anyone.out("srun --gres=gpu:2 bash -e cases").split("==")
    for (change, flags, positions), output in zip(cases, outputs, strict=True):
        assert holds(output, *positions), (change, flags, output)
    anyone.refused(f"srun --gres=gpu:2 env CUDA_VISIBLE_DEVICES={UUIDS[3]} sdocker run lab/debian true", UUIDS[3])


def test_variables_inside(user, first_gpu_taken):
    show = "sh -c 'echo $CUDA_VISIBLE_DEVICES $SDOCKER_GPU_UUIDS'"
    assert (
        user.out(f"srun --gres=gpu:3 sdocker run --gpus device=2,0 lab/debian {show}") == f"1,0 {UUIDS[3]},{UUIDS[1]}"
    )


def test_gpus_command(user, first_gpu_taken):
    assert user.out("srun --gres=gpu:1 sdocker gpus").splitlines()[1].split() == ["1", "0", "0000:3d:00.0", UUIDS[1]]
    assert json.loads(user.out("srun sdocker gpus --json"))["gpus"] == []


def test_gpus_command_in_direct_mode(direct, first_gpu_taken):
    assert direct.out("srun --gres=gpu:1 sdocker gpus").splitlines()[1].split() == ["1", "0", "0000:3d:00.0", UUIDS[1]]


def test_handwritten_gres_conf_numbers_by_file(user):
    with overrides.reconfigured("/etc/slurm/gres.conf", lambda _: "Name=gpu File=/dev/nvidia[0-3]\n"):
        assert user.out("srun --gres=gpu:1 sdocker gpus").splitlines()[1].split()[:2] == ["0", "0"]
        assert holds(user.out(f"srun --gres=gpu:1 sdocker run lab/debian {LOOK}"), 1)


def test_node_without_constrain_devices(user, direct, other):
    direct.program("cuda.c")
    with overrides.reconfigured("/etc/slurm/cgroup.conf", lambda text: text.replace("Devices=yes", "Devices=no")):
        other.start("srun --gres=gpu:1 sh -c 'echo held; sleep 600'").expect("held")
        assert user.out("srun env CUDA_VISIBLE_DEVICES=0,1,2,3 ./cuda").split() == UUIDS
        for who in (user, direct):
            run = f"sdocker run lab/debian {LOOK}"
            assert holds(who.out(f"srun --gres=gpu:2 {run}"), 1, 2)
            assert holds(who.out(f"srun --gres=gpu:2 env CUDA_VISIBLE_DEVICES=0,1,2,3 {run}"), 1, 2)
            assert holds(who.out(f"srun --gres=gpu:1 env -i PATH=$PATH SDOCKER_MODE=$SDOCKER_MODE {run}"), 1)
            assert holds(who.out(f"srun env CUDA_VISIBLE_DEVICES=0 {run}"))
            assert holds(who.out(f"salloc --gres=gpu:2 srun --gres=none {run}"))
            assert who.out("srun -n2 --gpus-per-task=1 sdocker run lab/debian ./cuda | sort").split() == UUIDS[1:3]
            who.refused(
                f"srun --gres=gpu:1 env CUDA_VISIBLE_DEVICES=0 {run} >&2".replace(" 2>&1", ""), "no GPU of this task"
            )


def test_node_without_gpus_or_driver(anyone):
    files = [*nodes.path("node1", "/dev").glob("nvidia*"), *nodes.path("node1", "/usr/lib").glob("*/libnvidia-ml.so.1")]
    with contextlib.ExitStack() as node:
        job = anyone.start('srun bash -c "echo ready; read; CUDA_VISIBLE_DEVICES=0 sdocker run lab/debian ls /dev"')
        job.expect("ready")
        for file in files:
            node.enter_context(overrides.replaced(file.relative_to(nodes.path("node1", "/")), None))
        job.process.stdin.write(b"\n")
        job.process.stdin.flush()
        assert job.finish() == 0
    assert "null" in job.seen and "nvidia" not in job.seen


def test_nvidia_as_default_runtime_adds_nothing(direct, docker):
    direct.program("cuda.c")

    def edit(text):
        return json.dumps(json.loads(text) | {"default-runtime": "nvidia"})

    with overrides.reconfigured("/etc/docker/daemon.json", edit, "dockerd"):
        assert docker.out("srun docker run --rm lab/debian nvidia-smi -L").count("GPU-") == 4
        assert holds(direct.out(f"srun sdocker run lab/debian {LOOK}"))
        assert holds(direct.out(f"srun --gres=gpu:1 sdocker run lab/debian {LOOK}"), 0)


def test_nvidia_smi_without_a_gpu_says_how_to_get_one(user):
    done = user.run("srun sdocker run lab/debian nvidia-smi")
    assert done.returncode == 127 and "--gres=gpu:1" in done.stderr
