"""The engine's containers are held to their limits, stopped gently, and undisturbed by ids beyond the range."""

import pytest
from lab import cleanup, overrides

pytestmark = pytest.mark.slow
JOB = "--mem=2G -c2"
DOCKER = 'docker() { sdocker with-docker --image lab/busybox docker "$@"; }\n'
STRAY_ROOT = """
import tarfile
with tarfile.open("root.tar", "w", format=tarfile.PAX_FORMAT) as archive:
    archive.add("/bin/busybox", "busybox")
    info = tarfile.TarInfo("secret")
    info.uid = info.gid = 1700000046
    info.mode = 0o600
    archive.addfile(info)
"""


def test_a_limit_covers_all_of_a_containers_processes(user):
    script = """
    hold='dd if=/dev/zero bs=$0 count=1 2> /dev/null | { head -c 1 > /dev/null; touch /tmp/$0; sleep 600; }'
    docker run -d --name box --memory 100m --cpus 1 lab/busybox sh -c "nproc; $hold" 45M > id
    docker exec box sh -c 'until [ -e /tmp/45M ]; do sleep 0.1; done; nproc'; docker logs box
    docker exec -u 999 box sh -c "$hold" 75M || echo $?
    docker run --name free lab/busybox sh -c 'dd if=/dev/zero of=/dev/null bs=200M count=1 2> /dev/null; nproc'
    docker run --name runaway --memory 50m lab/busybox tail /dev/zero || echo $?
    docker inspect -f '{{.State.Running}} {{.State.OOMKilled}}' box free runaway
    docker update --memory 60m --memory-swap 60m box > id || echo refused
    docker kill box > id
    """
    states = ["true true", "false false", "false true"]
    assert user.job(DOCKER + script, JOB) == ["1", "1", "137", "2", "137", *states, "refused"]


def test_an_image_with_an_id_beyond_the_range_is_pulled_built_on_and_run(user):
    name = "node1:5000/stray"
    user.out(f"python3 -; sdocker import root.tar {name}; sdocker push {name}; sdocker rmi {name}", input=STRAY_ROOT)
    user.write("Dockerfile", f'FROM {name}\nCOPY root.tar /\nRUN ["/busybox", "tar", "-xf", "/root.tar", "secret"]\n')
    script = f"""
    sdocker build -q -t made . > id; sdocker run made /busybox ls /secret
    docker run -u 1700000046 {name} /busybox sh -ec '/busybox cat /secret; echo read'
    docker run {name} /busybox sh -ec '/busybox chown 9:8 /secret; /busybox stat -c %u:%g /secret'
    """
    assert user.job(DOCKER + script, JOB) == ["/secret", "read", "9:8"]


SERVICE = """
docker run -d --stop-signal USR1 -v $PWD:/here lab/busybox \\
    sh -c 'trap "sleep 0.2; echo gently > /here/stopped; exit" USR1; touch /here/up; sleep 600 & wait' > id
until [ -e up ]; do sleep 0.1; done
"""


@pytest.mark.parametrize("end", ["by itself", "scancel"])
def test_a_container_gets_its_stop_signal_at_the_jobs_end(user, end):
    job = user.batch(DOCKER + SERVICE + "echo ready; " + ("sleep 600" if end == "scancel" else "true"), JOB)
    user.wait_for("ready")
    if end == "scancel":
        user.out(f"scancel {job}")
    user.wait_job(job)
    cleanup.settle()
    assert user.read("stopped").strip() == "gently"


def test_a_range_is_enough_without_sdockerd(user):
    """The work directory is too long for a socket's path, and the step that starts the engine has no GPU."""
    user.out("export SDOCKER_STORE=$PWD/store; for name in lab/busybox lab/debian; do sdocker tag $name $name; done")
    script = f"""
    export SDOCKER_STORE=$PWD/store SDOCKER_WORK_DIR=/dev/shm/{"long" * 20}; mkdir -p $SDOCKER_WORK_DIR
    srun --gres=none sdocker with-docker --image lab/debian true
    docker run --gpus all -u 999 lab/debian sh -c 'id -u; nvidia-smi -L | wc -l'
    """
    with overrides.no_admin():
        assert user.job(DOCKER + script + SERVICE, f"{JOB} --gres=gpu:1") == ["999", "1"]
        cleanup.settle()
    assert user.read("stopped").strip() == "gently"
