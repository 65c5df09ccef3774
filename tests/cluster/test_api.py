"""Docker's API, as its clients use it. Where real Docker gets the same commands, it must give the same results."""

import re
import time
from xml.etree import ElementTree

import pytest
from lab import api_clients, driving

# It has docker-py.
PYTHON = "/opt/sdocker/bin/python"
# Docker's own command, and not the link to ours.
WITH_OUR_SOCKET = 'eval "$(sdocker as-docker ./bin)"; rm bin/docker\n'
COMMANDS = r"""
try() { "$@" 2> /dev/null && echo "status 0" || echo "status $?"; }
run="docker run --network none"
try $run --rm lab/busybox sh -c 'echo out; echo err >&2; exit 3'
$run --rm lab/busybox sh -c 'echo out; echo err >&2' 2>&1 > /dev/null
head -c 3000000 /dev/zero | $run --rm -i lab/busybox cat | wc -c
$run --rm -t lab/busybox sh -c 'tty; echo $TERM' | od -c
try $run --rm lab/busybox missing; try $run --rm lab/busybox /etc; try $run --rm --memory 1 lab/busybox true
try docker run --rm -p 127.0.0.1:18123:80 -p 127.0.0.1:18123:81 lab/busybox true
$run -d --name box -e A=1 -w /tmp -l team=a lab/busybox sh -c 'echo one; echo two >&2; exec sleep 600' > /dev/null
try docker exec -e B=2 box sh -c 'echo $A $B $PWD; exit 4'
head -c 3000000 /dev/zero | docker exec -i box cat | wc -c
docker exec -t box tty | od -c
try docker exec box sh -c 'kill -TERM $$'
docker exec -d box touch /made; until docker exec box test -e /made; do sleep 0.1; done
docker logs box 2> /dev/null; docker logs box 2>&1 > /dev/null
docker top box -o pid,comm | awk '{print $2}'
docker ps --filter label=team=a --format '{{.Names}} {{.Image}} {{.State}} {{.Command}} {{.Networks}}'
docker inspect --format '{{.Config.Cmd}} {{.Config.Labels}} {{.HostConfig.NetworkMode}} {{.Path}}' box
docker stats --no-stream --format '{{.Name}}' box
try docker run --name box lab/busybox true; try docker rm box
docker pause box; try docker exec box true; docker unpause box; docker rename box crate
docker restart -t 0 crate; docker kill crate; docker wait crate; try docker kill crate
docker events --since 0 --until $(date +%s.%N) --filter container=$(docker ps -aq --no-trunc) \
    --filter event=create --filter event=rename --filter event=die --filter event=pause --format '{{.Action}}'
docker container prune -f | grep -c '^[0-9a-f]\{64\}$'; docker ps -aq
"""


def test_dockers_command_gives_dockers_results(alone, docker):
    ours = alone.job(WITH_OUR_SOCKET + COMMANDS)
    assert len(ours) > 30 and ours == docker.job(COMMANDS)


def test_docker_py_and_bad_clients(either):
    either.program("api_client.py")
    checks = ["one_world", "settings", "refusals", "bad_clients"]
    # The step has no GPU, and the API has the job's.
    script = f"srun --gres=none sdocker as-docker {PYTHON} api_client.py {' '.join(checks)}"
    assert either.job(script, "-c2 --mem=1G --gres=gpu:2") == checks


def test_only_its_job_may_connect_and_it_ends_with_that(user):
    script = """
    eval "$(sdocker as-docker ./bin)"; rm bin/docker; echo $DOCKER_HOST > host
    docker run -d --name left lab/busybox sleep 600; docker events & docker wait left &
    echo ready; until [ -e done ]; do sleep 0.1; done
    """
    job = user.batch(script)
    user.wait_for("ready")
    ask = "env DOCKER_HOST=$(cat host) docker ps --format '{{.Names}}'"
    assert user.out(f"srun --jobid={job} --overlap {ask}") == "left"
    for stranger in (ask, f"srun {ask}"):
        assert f"only its user's processes in job {job}" in user.run(stranger).stderr
    user.write("done", "")
    user.wait_job(job)
    driving.until(lambda: user.run("test -e $(sed s,unix://,, host)").returncode, "the socket to go")


@pytest.mark.slow
def test_terminals(alone):
    script = "docker run -it --name t lab/busybox; docker exec -it t sh; echo ended $?"
    shell = alone.terminal(f"srun --pty sdocker as-docker bash -c '{script.replace('docker', '/usr/bin/docker')}'")
    for rows, keys in ((30, "\x10\x11"), (40, "exit 7\n")):
        shell.expect("/ # ")
        shell.resize(rows, 100)
        shell.type(f"until stty size | grep '{rows} 10[0]'; do sleep 0.1; done\n")
        shell.expect(rf"{rows} 100\s+/ # ")
        shell.type(keys)
    shell.expect("ended 7")
    assert shell.finish() == 0


@pytest.mark.slow
def test_harnesses_need_no_docker_on_the_node(without_docker, alone):
    alone.program("api_client.py")
    settings = f"PYTHONPATH={api_clients.mini_swe_agent()} MSWEA_SILENT_STARTUP=1 MSWEA_GLOBAL_CONFIG_DIR=$PWD"
    script = f"""
    export {settings}
    sdocker as-docker {PYTHON} api_client.py swe_bench mini_swe_agent many_at_once
    MSWEA_DOCKER_EXECUTABLE=/usr/bin/docker sdocker as-docker {PYTHON} api_client.py mini_swe_agent
    """
    assert alone.job(script, "-c2 --mem=2G") == ["swe_bench", "mini_swe_agent", "many_at_once", "mini_swe_agent"]


OF_SWARM = ("swarm", "service", "services", "secret", "config", "plugin", "nodes")
# These would contact Docker Hub or another host that is not the lab's.
OUTSIDE = (
    *("test_build_streaming", "test_build_from_stringio", "ConnectionTimeoutTest", "test_pull", "test_get_load_image"),
    *("test_prune_images", "test_inspect_distribution", "test_run_with_image_that_does_not_exist"),
    *("(ImageCollectionTest and test_list)", "test_tag_and_remove", "test_build_with_cache_from"),
)


@pytest.mark.slow
def test_docker_pys_own_tests(user):
    top = api_clients.docker_py_source()
    ignored = " ".join(f"--ignore-glob='*_{name}_test.py'" for name in OF_SWARM)
    script = f"""
    export SDOCKER_STORE=$PWD/store
    mkdir -p image/var/opt; id=$(sdocker create lab/busybox); sdocker export $id | tar -xC image; sdocker rm $id
    echo postgres:x:70:70::/var/lib/postgresql:/bin/sh >> image/etc/passwd
    tar -cC image --owner=0 --group=0 . | sdocker import --change 'CMD ["/bin/sh"]' - alpine:3.10
    for name in alpine busybox; do sdocker tag alpine:3.10 $name; done
    cp -r {top}/source .; cd source; mkdir tmp
    export TMPDIR=$PWD/tmp HOME=$PWD PYTHONPATH={top}/modules
    sdocker as-docker python3 -m pytest tests/integration {ignored} \\
        --ignore=tests/integration/credentials -k 'not ({" or ".join(OUTSIDE)})' \\
        --timeout=60 --junit-xml=../results.xml -v
    """
    job = user.batch(script, "-c2 --mem=3G --time=30")
    while user.run(f"squeue --noheader --jobs={job}").stdout:
        time.sleep(5)
    assert re.search(r"\d+ passed", user.read("out")), user.read("out")
    for case in ElementTree.fromstring(user.read("results.xml")).iter("testcase"):
        for fault in (*case.iter("failure"), *case.iter("error")):
            print(case.get("classname").split(".")[2], case.get("name"), fault.get("message")[-300:])
    print(summary := user.read("out").splitlines()[-1])
    assert int(re.search(r"(\d+) passed", summary)[1]) >= 190
