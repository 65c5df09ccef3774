"""Every device that Slurm can allocate reaches the container, and only that, also with two jobs at once."""

import json
import re

import pytest
from lab import driving, nodes, overrides, versions

# A block device is listed with the type of its mount point, so `-type b` would miss it.
OPENABLE = """for f in $(find /dev -type c -print -o -exec test -b {} \\; -print |
    grep -E 'nvidia[0-9]|cap[0-9]|kfd|dri|infin|fpga|ssd|extra' | sort); do
    if [ -r $f ]; then echo $f; else echo closed $f; fi
done
"""


def two_jobs(users, options, script, flags=""):
    """What each of two jobs that run at once prints in a container."""
    jobs = []
    for who in users:
        who.write("look", f"{script}\necho end; cat")
        jobs.append(who.start(f"srun {options} sdocker run {flags} lab/debian sh look"))
        jobs[-1].expect("end\n")
    outputs = [job.seen.splitlines()[:-1] for job in jobs]
    assert [job.finish() for job in jobs] == [0, 0]
    return outputs


def unconstrained():
    return overrides.reconfigured("/etc/slurm/cgroup.conf", lambda text: text.replace("Devices=yes", "Devices=no"))


def instance(number, layout=2):
    first = 3 + 135 * 2 + 9 * number
    uuid = f"MIG-{str(number) * 8}-000{layout}-4000-8000-000000000001"
    return [uuid, uuid, uuid, *(f"/dev/nvidia-caps/nvidia-cap{first + offset}" for offset in (0, 1)), "/dev/nvidia2"]


def test_mig(user, other, direct):
    script = f"./cuda; echo $CUDA_VISIBLE_DEVICES; nvidia-smi -L | grep -o 'MIG-[^)]*'; {OPENABLE}"
    slice_of_a_card = "--gres=gpu:1g.10gb:1"
    for who in (user, other, direct):
        who.program("cuda.c")
    with overrides.devices("mig", "2"):
        for route in versions.routes():
            with overrides.route(route):
                assert two_jobs((user, direct), slice_of_a_card, script) == [instance(1), instance(2)]
        # Slurm's own numbering is the judge of ours. In the lab, 22.05 starts no step on the whole cards.
        for gres in ("1g.10gb:2", *["3"] * (versions.slurm_release() > "23")):
            slurms, listed = user.out(
                f"srun --gres=gpu:{gres} sh -c 'echo $SLURM_STEP_GPUS; sdocker gpus --json'"
            ).split("\n", 1)
            assert ",".join(str(gpu["slurm_index"]) for gpu in json.loads(listed)["gpus"]) == slurms
        assert len({*user.out("srun -n2 --gpus-per-task=1 sdocker run lab/debian ./cuda").split()}) == 2
        with unconstrained():
            assert two_jobs((user, other), slice_of_a_card, script) == [instance(1), instance(2)]

        daemon = driving.service("pid", "sdockerd")
        nodes.admin("node1", "lab-devices", "mig", "3")
        assert two_jobs((user, other), slice_of_a_card, script) == [instance(1, 3), instance(2, 3)]
        assert daemon == driving.service("pid", "sdockerd")


@pytest.mark.parametrize("route", ["auto", "binds"])
def test_a_driver_upgrade_under_sdockerd(user, root, route):
    user.write("look", "nvidia-smi -L >&2 && grep -o 'libcuda.so.[0-9]*[.][0-9.]*' /proc/self/mountinfo | sort -u")
    show = "srun --gres=gpu:1 sdocker run lab/debian sh look"
    with overrides.route(route):
        assert user.out(show) == "libcuda.so.570.86.15"
        try:
            # The CDI spec still names the old files.
            root.out("KEEP=1 /lab/gpu/install 1 580.1.2; ldconfig")
            assert user.out(show) == "libcuda.so.580.1.2"
        finally:
            root.out("/lab/gpu/install 1")


def test_shards_and_mps(user, other, root):
    versions.require_slurm("23.02", "shards that get their GPU in the lab")
    script = "nvidia-smi -L | cut -c 23-30; "
    script += "echo $CUDA_VISIBLE_DEVICES $SLURM_SHARDS_ON_NODE $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
    script += "; ls /tmp/nvidia-mps 2> /dev/null; readlink /proc/self/ns/ipc"
    with overrides.devices("shards"), overrides.replaced("/tmp/nvidia-mps/control", ""):
        host = root.out("readlink /proc/self/ns/ipc")
        first, second = (lines[:-1] for lines in two_jobs((user, other), "--gres=shard:2", script))
        assert first[1:] == second[1:] == ["0 2"] and {first[0], second[0]} == {"GPU-1111", "GPU-2222"}
        share = user.out("srun --gres=mps:30 printenv CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
        assert two_jobs((user, other), "--gres=mps:30", script) == [["GPU-3333", f"0 {share}", "control", host]] * 2


def test_amd(user, other, direct):
    script = f"echo $ROCR_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES $SDOCKER_GPU_UUIDS; {OPENABLE}"

    def has(*numbers):
        uuids = ",".join(f"GPU-a0d{number}" for number in numbers)
        return [f"0,1 0,1 {uuids}", *(f"/dev/dri/renderD{128 + number}" for number in numbers), "/dev/kfd"]

    with overrides.devices("amd"):
        usual = "--device=/dev/kfd --group-add user1"
        assert two_jobs((user, direct), "--gres=gpu:2", script) == [has(0, 1), has(2, 3)]
        with unconstrained():
            assert two_jobs((user, other), "--gres=gpu:2", script) == [has(0, 1), has(2, 3)]
        run, look = "srun --gres=gpu:2 sdocker run", "lab/debian sh look < /dev/null"
        one = ["0 0 GPU-a0d1", "/dev/dri/renderD129", "/dev/kfd", "end"]
        assert user.out(f"{run} {usual} -e ROCR_VISIBLE_DEVICES=1 {look}").splitlines() == one
        assert (
            user.out(f"HIP_VISIBLE_DEVICES=1 {run} --runtime amd --device amd.com/gpu=all {look}").splitlines() == one
        )
        assert user.out(f"{run} --gpus device=1,0 {look}").startswith("1,0 0,1 GPU-a0d1,GPU-a0d0\n")
        assert "renderD128" not in user.out(f"{run} --device /dev/dri/renderD129 {look}")
        assert user.out(f"srun sdocker run {look}") == "end"
        assert "4 AMD GPUs" in user.run("sdocker doctor").stdout


def test_infiniband_and_other_gres(user, other, direct, root):
    versions.require_slurm("23.02", "a device filter for a GRES that has no plugin")

    def has(number):
        verbs = [f"/dev/infiniband/{name}" for name in ("rdma_cm", f"uverbs{number}", "uverbs2")]
        return [f"/dev/fpga{number}", *verbs, f"/dev/ssd{number}"]

    gres, look = "--gres=nic:1,fpga:1,ssd:1", "lab/debian sh look < /dev/null"
    with overrides.devices("others"):
        assert two_jobs((user, direct), gres, OPENABLE) == [has(0), has(1)]
        with unconstrained():
            assert "/dev/fpga1" in user.out(f"srun {gres} sh look < /dev/null")
            assert two_jobs((user, other), gres, OPENABLE) == [has(0), has(1)]
        limit = "sh -c 'ulimit -l'"
        assert (
            user.out(f"ulimit -Sl 1234; srun sdocker run -v /dev/infiniband:/dev/infiniband lab/debian {limit}")
            == "1234"
        )

        mounted = "--container-image=lab/debian --container-mounts=/dev/infiniband/uverbs2 ls /dev/infiniband"
        assert user.out(f"srun --gres=nic:1 {mounted}").split() == ["rdma_cm", "uverbs2"]

        narrowed = user.out(f"srun --gres=fpga:2,ssd:1 sdocker run --device /dev/fpga1 {look}").split()
        assert [path for path in narrowed if "infiniband" not in path] == ["/dev/fpga1", "/dev/ssd0", "end"]
        user.refused(f"srun {gres} sdocker run --device /dev/fpga1 {look}", "/dev/fpga1 is not among")
        user.refused(f"srun sdocker run --device /dev/infiniband/umad0 {look}", "umad0")

        show = "lab/debian sh -c 'env | grep ^DOCKER_RESOURCE | sort; ls /dev/ssd?'"
        flags = "--generic-resource SSD=1 --generic-resource seat=3"
        assert user.out(f"srun --gres=ssd:2,seat:3 sdocker run {flags} {show}").split() == [
            "DOCKER_RESOURCE_SEAT=3",
            "DOCKER_RESOURCE_SSD=/dev/ssd0",
            "/dev/ssd0",
        ]
        for asked in ("SSD=2", "seat=4", "fpga=1"):
            user.refused(f"srun --gres=ssd:1,seat:3 sdocker run --generic-resource {asked} {look}", asked, "--gres")

        if "cdi" not in versions.routes():
            return
        kind = [
            {
                "name": str(n),
                "containerEdits": {
                    "env": [f"A={n}"],
                    "deviceNodes": [{"path": f"/dev/fpga{n}"}],
                    "mounts": [{"hostPath": "/etc/hostname", "containerPath": f"/tool{n}", "options": ["bind", "ro"]}],
                },
            }
            for n in (0, 1)
        ]
        spec = json.dumps({"cdiVersion": "0.5.0", "kind": "example.com/fpga", "devices": kind})
        with (
            overrides.replaced("/etc/cdi/fpga.json", spec),
            overrides.policy('[devices]\ncdi_kinds = ["example.com/fpga"]'),
        ):
            driving.until(
                lambda: not root.run("docker run --rm --device example.com/fpga=0 lab/busybox").returncode, "Docker"
            )
            assert two_jobs((user, other), "--gres=fpga:1", "ls /tool? /dev/fpga?") == [
                [f"/dev/fpga{n}", f"/tool{n}"] for n in (0, 1)
            ]


def test_a_sites_devices_come_only_where_the_task_can_open_them(user, docker, root):
    user.write("look", OPENABLE)
    root.out(
        "mkdir -p /dev/extra/shut; cd /dev/extra; chmod 700 shut;"
        "for f in open shut/in; do mknod -m 666 $f c 1 5; done; mknod -m 600 roots c 1 5"
    )
    try:
        assert user.out("srun sdocker run lab/debian sh look") == ""
        with overrides.policy('[devices]\nfiles = ["/dev/extra/*", "/dev/extra/shut/*"]'):
            assert user.out("srun sdocker run lab/debian sh look") == "/dev/extra/open"
        docker.out("docker run --rm -u 2003 --device /dev/extra/shut/in lab/debian test -r /dev/extra/shut/in")
    finally:
        root.out("rm -r /dev/extra")


def test_swarms_gpu_resources(user):
    show = "lab/debian sh -c 'echo $DOCKER_RESOURCE_GPU$DOCKER_RESOURCE_NVIDIA_GPU; nvidia-smi -L'"
    for name in ("gpu", "NVIDIA-GPU"):
        named, *listed = user.out(f"srun --gres=gpu:3 sdocker run --generic-resource {name}=2 {show}").splitlines()
        assert named.split(",") == re.findall(r"GPU-[^)]+", "\n".join(listed)) and len(listed) == 2
    assert "DOCKER_RESOURCE_NVIDIA-GPU=GPU-1111" in user.out(
        "srun --gres=gpu:1 sdocker run --generic-resource NVIDIA-GPU=1 lab/debian env"
    )
    user.refused(f"srun --gres=gpu:1 sdocker run --generic-resource gpu=2 {show}", "gpu=2", "--gres=gpu:2")


def test_the_loaders_cache_on_the_binds_route(anyone):
    find = "ldconfig -p | grep -E 'lib(cuda|nvidia-ml|c).so.[16] ' | sed 's/.* => //' | grep -v gnu/libc.so"
    unaided = "env -u LD_LIBRARY_PATH nvidia-smi -L > /dev/null"
    found = ["/usr/local/nvidia/lib64/libnvidia-ml.so.1", "/usr/local/nvidia/lib64/libcuda.so.1"]
    with overrides.route("binds"):
        run = "srun --gres=gpu:1 sdocker run"
        assert anyone.out(f'{run} lab/debian sh -ec "{find}; {unaided}"').split() == found
        assert anyone.out(f'{run} -u 0 lab/debian sh -ec "{find}; ldconfig; {find}; {unaided}"').split() == found * 2


@pytest.mark.parametrize(("version", "wins"), [("580.10.01", True), ("550.10.01", False)])
def test_newer_compatibility_libraries_win(user, version, wins):
    user.program("cuda.c")
    (driver,) = nodes.path("node1", "/usr/lib").glob("*/libcuda.so.*.*")
    user.write("libcuda", driver.read_bytes())
    base = nodes.admin("node1", "docker", "create", "lab/debian").strip()
    nodes.admin("node1", "docker", "cp", f"{user.directory}/libcuda", f"{base}:/")
    nodes.admin("node1", "sh", "-c", f"docker commit {base} test/base; docker rm {base}")
    setup = "mkdir -p /usr/local/cuda/compat; cd /usr/local/cuda/compat; "
    setup += f"mv /libcuda libcuda.so.{version}; ln -s libcuda.so.* libcuda.so.1"
    try:
        with (
            overrides.route("binds"),
            overrides.image("test/compat", setup, ["ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64"], "test/base"),
        ):
            done = user.run("srun --gres=gpu:1 sdocker run -e LD_DEBUG=libs test/compat ./cuda")
    finally:
        nodes.admin("node1", "docker", "rmi", "test/base")
    place = "/usr/local/cuda/compat" if wins else "/usr/local/nvidia/lib64"
    assert done.stdout.startswith("GPU-1111") and f"calling init: {place}/libcuda.so.1" in done.stderr
