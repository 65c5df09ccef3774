"""A container's life from `create` to `rm`. Real Docker gets the same commands, and must give the same results."""

import pytest

# `try` prints a status, and the test's lines leave out what differs between any two runs.
START = """
try() { "$@" 2> /dev/null && echo "status 0" || echo "status $?"; }
state() { docker inspect --format "$2" "$1"; }
await() { until [ "$(state "$1" "$2")" = "$3" ]; do sleep 0.1; done; }
none="--network none"
"""
AS_DOCKER = 'eval "$(sdocker as-docker ./bin)"\n'
CREATE_AND_START = r"""
mkdir data; echo early > early
id=$(docker create $none --name first -e A=1 -v $PWD/data:/data \
    lab/busybox sh -c 'cat /early >> /runs; cat /runs; exit 3')
state first '{{.State.Status}} {{.Config.Env}} {{.Config.Cmd}} {{.State.StartedAt}}'
docker ps -aq --filter status=created | wc -l
docker cp -q early first:/early; docker cp -q early first:/data/; cat data/early
try docker exec first true
docker start first; docker wait first
try docker start -a first
docker logs first | wc -l
# Docker lists the mount point too.
docker diff first | grep -v /data | sort
docker rename first second; try docker inspect first; [ "$(state second '{{.Id}}')" = $id ]
docker rm second
docker create $none -i --name in lab/busybox cat > /dev/null; echo typed | docker start -ai in; docker rm in
docker create $none --name broken lab/busybox /missing > /dev/null; try docker start broken; docker rm broken
try docker start nothing
docker create $none --name filled -v life:/etc lab/busybox ls /etc/early /etc/passwd > /dev/null
docker cp -q early filled:/etc; try docker volume rm life
docker start -a filled; docker rm filled; docker volume rm life
"""
IN_THE_BACKGROUND = r"""
docker run $none -d --rm --name server \
    lab/busybox sh -c 'trap exit TERM; echo up >> /starts; sleep 600 & wait' > /dev/null
until docker top server | grep -q ' sleep 600$'; do sleep 0.1; done
docker top server -o pid,comm | awk '{print $2}'
docker pause server; state server '{{.State.Status}} {{.State.Running}}'
try docker exec server true; try docker pause server
docker unpause server; try docker unpause server
docker start server; docker restart server
until [ "$(docker exec server cat /starts | wc -l)" = 2 ]; do sleep 0.1; done
docker pause server; docker rm -f server
docker run $none -di --name sh lab/busybox sh > /dev/null
{ echo 'echo out; exit 5'; docker wait sh > /dev/null; } | try docker attach sh
try docker attach sh; docker logs sh; docker rm sh
docker run $none --rm -a stdout lab/busybox sh -c 'echo shown; echo hidden >&2' 2>&1
echo fed | docker run $none -i -a stdin --name fed lab/busybox cat | wc -c
docker wait fed; docker logs fed; docker rm fed
"""
HEALTH_AND_LOG = r"""
docker run $none -d --name checked --health-cmd 'cat /well' --health-interval 200ms --health-retries 2 \
    lab/busybox sleep 600 > /dev/null
await checked '{{.State.Health.Status}}' unhealthy
docker exec checked sh -c 'echo yes > /well'; await checked '{{.State.Health.Status}}' healthy
docker ps --filter health=healthy --format '{{.Status}}' | grep -o '(.*)'
state checked '{{.State.Health.FailingStreak}} {{json .Config.Healthcheck}}'
docker rm -f checked
docker run $none -d --name slow --health-cmd 'sleep 60' --health-interval 100ms --health-timeout 100ms \
    --health-retries 1 lab/busybox sleep 600 > /dev/null
await slow '{{.State.Health.Status}}' unhealthy
state slow '{{(index .State.Health.Log 0).ExitCode}}'; docker rm -f slow
docker run $none -d --name long --log-opt max-size=100k \
    lab/busybox sh -c 'seq 100000; sleep 0.2; echo last' > /dev/null
docker wait long; docker logs long | tail -1; [ $(docker logs long | wc -c) -lt 200000 ]; docker rm long
try docker run --rm --health-interval soon lab/busybox true
"""


@pytest.mark.parametrize(
    "script", [CREATE_AND_START, IN_THE_BACKGROUND, HEALTH_AND_LOG], ids=["start", "run", "health"]
)
def test_the_same_commands_give_dockers_results(other, docker, script):
    ours = other.job(AS_DOCKER + START + script)
    assert len(ours) > 5 and ours == docker.job(START + script)


def test_a_later_step_starts_it_with_its_own_gpus(alone):
    script = """
    srun --gres=none sdocker create --name c lab/debian sh -c 'echo run >> /runs; wc -l < /runs; nvidia-smi -L | wc -l'
    srun --gres=gpu:2 sdocker start -a c
    srun --gres=gpu:1 sdocker start -a c
    """
    assert alone.job(script, "--gres=gpu:2")[1:] == ["1", "2", "2", "1"]


@pytest.mark.slow
def test_a_terminal_can_be_attached_and_left(user):
    shell = user.terminal("srun --pty bash -c 'sdocker run -dit --name t lab/busybox; sdocker attach t; sdocker ps -q'")
    shell.expect("[0-9a-f]{64}")
    shell.type("stty size; echo $((6 * 7))\n")
    shell.expect(r"24 80\s+42")
    shell.type("\x10\x11")
    shell.expect(r"[0-9a-f]{12}\s")
    assert shell.finish() == 0


@pytest.mark.slow
def test_an_images_health_check_runs_in_the_background(user):
    script = """
    { echo 'FROM lab/busybox'; echo 'HEALTHCHECK --interval=100ms CMD ["true"]'; } > Dockerfile
    sdocker build -q -t checked . > /dev/null
    sdocker run -d --name on checked sleep 600 > /dev/null
    sdocker run -d --name off --no-healthcheck checked sleep 600 > /dev/null
    until sdocker ps --filter health=healthy --format '{{.Names}}' | grep .; do sleep 0.1; done
    sdocker ps --filter health=none --format '{{.Names}}'
    """
    assert user.job(script) == ["on", "off"]


def test_a_health_check_may_print_more_than_the_job_has_memory(user):
    script = """
    sdocker run -d --name loud --health-interval 100ms --health-retries 1 \\
        --health-cmd 'echo first > /dev/stdout && dd if=/dev/zero bs=1M count=400' lab/busybox sleep 600 > /dev/null
    while [ $(sdocker inspect -f '{{.State.Health.Status}}' loud) = starting ]; do sleep 0.1; done
    sdocker inspect -f '{{.State.Health.Status}} {{json (index .State.Health.Log 0).Output}}' loud
    """
    assert user.job(script, "--mem=256M") == ['healthy "first\\n"']


RECREATED = r"""
docker run $none --name base -e A=1 lab/busybox sh -c 'mkdir /db; echo first > /db/rows; exec sleep 0'
docker commit -c 'VOLUME /db' -c 'LABEL a=1' base test/database > /dev/null
docker run $none --name labelled -l b=2 --entrypoint true test/database; docker commit labelled test/more > /dev/null
state test/more '{{.Config.Env}} {{.Config.Entrypoint}} {{json .Config.Cmd}} {{json .Config.Labels}}'
echo 'services: {db: {image: test/database, command: sleep 600, network_mode: none, environment: ["V=$V"],
    stop_grace_period: 0s}}' > compose.yaml
V=1 docker compose -p life up -d; docker exec life-db-1 sh -c 'echo second >> /db/rows'
V=2 docker compose -p life up -d; docker exec life-db-1 sh -c 'echo $V; cat /db/rows'
V=2 docker compose -p life down; docker rm base labelled; docker volume prune -f > /dev/null
docker rmi test/more test/database > /dev/null
"""


@pytest.mark.slow
def test_a_commit_keeps_settings_and_compose_keeps_an_images_volume(other, docker):
    ours = other.job(AS_DOCKER + START + RECREATED)
    assert ours[1:4] == ["2", "first", "second"] and ours == docker.job(START + RECREATED)
