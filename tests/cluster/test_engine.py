"""The job's own Docker."""

import json
import re

import pytest
from lab import cleanup, nodes, overrides

pytestmark = pytest.mark.slow
JOB = "--mem=2G -c2"
DOCKER = 'docker() { sdocker with-docker docker "$@"; }\n'
UUIDS = [f"GPU-{digit * 8}-0000-4000-8000-000000000001" for digit in "1234"]
COMPOSE = """
services:
  web:
    image: mine
    command: sh -c 'echo served > /data/index.html; exec httpd -f -h /data'
    volumes: [data:/data]
    ports: ["18080:80"]
    healthcheck: {test: wget -qO- localhost, interval: 0.3s, retries: 100}
  worker:
    image: lab/debian
    command: bash -c 'nvidia-smi -L; exec 3<> /dev/tcp/web/80;
      printf "GET / HTTP/1.0\\r\\n\\r\\n" >&3; tail -1 <&3; sleep 600'
    init: true
    depends_on: {web: {condition: service_healthy}}
    deploy: {resources: {reservations: {devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]}}}
volumes: {data: {}}
"""
DOCKERFILE = """
ARG BASE=absent
FROM $BASE AS first
RUN --mount=type=cache,target=/cache --mount=type=secret,id=s <<END
cat /run/secrets/s > /secret; head -c 8 /dev/urandom | md5sum > /random
END
FROM ${BASE} AS wanted
COPY --from=first /secret /random /
COPY --chmod=700 context /context
FROM first
RUN false
"""


def processes():
    return nodes.admin("node1", "sh", "-c", "pgrep -lu 2001,2003,100000 || true")


def test_one_engine_serves_the_jobs_steps_and_ends_with_it(user):
    lines = user.job(
        DOCKER
        + """
        sdocker engine status || true
        srun -n2 -c1 sdocker with-docker docker info -f '{{.ID}}' | sort -u | wc -l
        sdocker engine put lab/busybox
        docker run -d --name box --group-add 3001 -v /home/project:/project -v $PWD:/here lab/busybox sleep 600 > id
        srun -n1 sdocker with-docker docker exec box sh -ec 'touch /here/made /project/$$; rm /project/$$
            mkdir -m 700 /own
            chown 999 /own; grep -c "job_.*step_extern" /proc/self/cgroup > /here/cgroups; touch /tmp/f'
        docker commit box changed > id; sdocker engine get changed; sdocker run changed stat -c %n /tmp/f
        sdocker engine stop; sdocker engine status || true; sdocker engine logs | grep -c 'shutdown complete'
        docker start box
        """,
        "--mem=2G -n2",
    )
    assert lines == ["not running", "1", "/tmp/f", "not running", "1", "box"]
    assert (user.files / "made").stat().st_uid == user.uid and int(user.read("cgroups"))
    cleanup.settle()
    assert processes() == ""


def test_every_way_to_ask_for_gpus_gives_only_the_jobs(user, other):
    other.start("srun --gres=gpu:1 sh -c 'echo held; sleep 600'").expect("held")
    show = "lab/debian sh -c 'echo $(nvidia-smi -L | grep -o \"GPU-[0-9]\")'"
    script = f"""
    sdocker engine put lab/debian
    for flags in '--gpus all' '--gpus 1' '--gpus device={UUIDS[2]}' '--device nvidia.com/gpu=1' \\
        '--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=0' '' '-v /dev:/dev --gpus all'; do
        docker run --rm $flags {show}
    done
    docker run --rm --gpus device={UUIDS[0]} lab/debian true 2>&1 | grep -c "not among this job's 2 GPUs" || true
    docker swarm init --advertise-addr 127.0.0.1 > id
    docker service create -d --no-resolve-image --restart-condition none --generic-resource GPU=2 \\
        --mount type=bind,src=$PWD,dst=/here lab/debian \\
        sh -c '(echo $DOCKER_RESOURCE_GPU; nvidia-smi -L) > /here/s; mv /here/s /here/swarm' > id
    until [ -e swarm ]; do sleep 0.2; done
    """
    lines = user.job(DOCKER + script, f"{JOB} --gres=gpu:2")
    assert lines == ["GPU-2 GPU-3", "GPU-2", "GPU-3", "GPU-3", "GPU-2", "", "GPU-2 GPU-3", "1"]
    assert sorted(re.findall(r"GPU-[-\w]+", user.read("swarm"))) == sorted(UUIDS[1:3] * 2)


def test_compose_and_two_users_at_once(user, docker):
    user.write("compose.yaml", COMPOSE)
    user.out("sdocker tag lab/busybox mine")
    line = "sdocker engine status --json > status || exec sdocker compose up --abort-on-container-exit"
    job = user.batch(line, f"{JOB} --gres=gpu:1")
    assert UUIDS[0] in user.wait_for("| served")
    assert user.out("busybox wget -qO- localhost:18080") == "served"
    script = f"""
    sdocker engine put lab/busybox; docker ps -q
    docker run -p 18080:80 lab/busybox true 2>&1 | grep -c 'address already in use' || true
    docker -H {json.loads(user.read("status"))["host"]} ps 2>&1 |
        grep -c 'permission denied' || true
    docker run -v /dev:/node lab/busybox sh -c 'true < /node/nvidia2' 2>&1 | grep -c 'not permitted' || true
    """
    assert docker.job(DOCKER + script, JOB) == ["1", "1", "1"]
    user.out(f"scancel --signal=KILL {job}")
    cleanup.settle()
    assert processes() == ""


def test_what_compose_builds_outlasts_the_job(user):
    user.write("compose.yaml", "services: {app: {build: ., image: composed}}")
    user.write("Dockerfile", "FROM scratch\nCOPY busybox /\n")
    user.out(f"cp /bin/busybox .; srun {JOB} sdocker compose build")
    assert user.out("ON=-wnode2 srun sdocker run composed /busybox echo ran") == "ran"
    done = user.run("sdocker tag composed other; sdocker rmi $(sdocker images -q composed)")
    assert "has several names" in done.stderr and "composed" in user.out("sdocker images")


def test_a_build_goes_to_the_store_and_its_cache_to_the_other_node(users):
    user = users("user1", "export SDOCKER_STORE=$PWD/store")
    user.out(
        "mkdir context; echo a > context/kept; touch context/ignored; echo hush > secret; sdocker tag lab/busybox base"
    )
    user.write("Dockerfile", DOCKERFILE.replace("\n", "\r\n", 3))
    user.write(".dockerignore", "context/ignored\nstore")
    build = f"srun {JOB} sdocker build -q -t made --build-arg BASE=base --target wanted --secret id=s,src=secret ."
    show = "ON= srun -w node2 sdocker run made sh -c 'cat /secret /random /context/*; stat -c %a /context/*'"
    assert user.out(build).startswith("sha256:")
    first = user.out(show).split()
    assert (first[0], *first[3:]) == ("hush", "a", "700")
    user.write("context/kept", "b\n")
    user.out(f"ON=--nodelist=node2; {build}")
    assert user.out(show).split() == [*first[:3], "b", "700"]
    # The base is there once.
    assert sum(path.stat().st_size > 100_000 for path in user.files.glob("store/layers/*")) == 1
    failed = user.run(f"srun {JOB} sdocker build --build-arg BASE=base --secret id=s,src=secret .")
    assert failed.returncode == 1 and "the build failed" in failed.stderr
    user.out("sdocker image prune --all")
    assert not any(path.is_file() for path in user.files.glob("store/build-cache/**/*"))


@pytest.mark.parametrize("end", ["kill", "time limit", "memory"])
@pytest.mark.parametrize("command", ["build --progress plain .", "compose up --abort-on-container-exit"])
def test_a_job_that_is_ended_in_a_build_or_in_compose_leaves_nothing(user, root, command, end):
    step = "dd if=/dev/zero of=/dev/null bs=1G count=1" if end == "memory" else "sleep 600"
    work = f"mkdir -m 0 /own; chown 9 /own; echo un''der way; {step}"
    user.write("Dockerfile", f"FROM lab/busybox\nRUN {work}")
    user.write("compose.yaml", f'services: {{app: {{image: lab/busybox, init: true, command: [sh, -c, "{work}"]}}}}')
    job = user.batch(f"sdocker {command}", "--mem=600M -c2")
    if end != "memory":
        user.wait_for("under way")
        root.out(f"scancel --signal=KILL {job}" if end == "kill" else f"scontrol update job={job} EndTime=now")
    assert "under way" in user.wait_job(job)
    cleanup.settle()
    assert processes() == "" and "unnamed" not in user.out("sdocker images")


def test_where_it_cannot_run_one_message_says_why(user, other, users):
    other.refused("srun sdocker with-docker true", "user2 has no range", "/etc/subuid")
    with overrides.replaced("/dev/net/tun", None):
        user.refused("srun sdocker compose up", "/dev/net/tun", "modprobe tun")
        assert "modprobe tun" in user.run("sdocker doctor").stdout
    with overrides.replaced("/usr/bin/slirp4netns", None):
        user.refused("srun sdocker with-docker true", "install slirp4netns")
    with overrides.policy('[registries]\ndeny = ["example.org"]'):
        user.refused("srun sdocker with-docker true", 'engine.use = "allow"')
    with overrides.policy('[engine]\nsubnet = "10.77.0.0/18"'):
        user.refused("srun sdocker with-docker true", "has routes into all of 10.77.0.0/18")
    with overrides.policy("[ranges]\npool_start = 1000000\npool_first_uid = 2004\npool_users = 1"):
        assert users("user3").out(f"srun {JOB} sdocker with-docker docker ps -q") == ""
