"""What everyday Compose files count on: restart policies, and volumes that outlast a change of the file."""

import pytest

pytestmark = pytest.mark.slow

RESTARTS = """
services:
  fails: {image: lab/busybox, command: sh -c 'echo run; exit 3', restart: "on-failure:2"}
  succeeds: {image: lab/busybox, command: echo run, restart: on-failure}
  loops: {image: lab/busybox, command: echo run, restart: always}
  serves: {image: lab/busybox, command: sh -c 'echo run; exec sleep 600', restart: unless-stopped}
"""
STORES = """
services:
  db: {image: with-volume, command: sleep 600, environment: [VERSION], volumes: [/anonymous]}
"""


def test_restart_policies(either):
    either.write("compose.yaml", RESTARTS)
    script = """
    eval "$(sdocker as-docker ./bin)"; rm bin/docker
    runs() { docker logs shop-$1-1 | wc -l; }
    await() { until [ $(runs $1) -ge $2 ]; do sleep 0.3; done; }
    docker compose -p shop up -d
    await fails 3; await loops 4; await serves 1
    kill $(docker top shop-serves-1 -o pid | tail -1); await serves 2
    sdocker restart shop-serves-1 > /dev/null; await serves 3
    kill $(docker top shop-serves-1 -o pid | tail -1); await serves 4
    until docker ps --format '{{.Names}} {{.Status}}' | grep 'loops-1 Restarting (0)' > /dev/null; do sleep 0.1; done
    if docker rm shop-loops-1; then exit 1; fi
    docker compose -p shop stop loops; sdocker kill shop-serves-1 > /dev/null
    before=$(runs loops); sleep 7; echo $(($(runs loops) - before))
    for name in fails succeeds serves; do
        echo $(runs $name) $(docker inspect -f '{{.State.Status}} {{.RestartCount}}' shop-$name-1)
    done
    docker compose -p shop start loops serves
    """
    assert either.job(script, "-c2 --mem=2G") == ["0", "3 exited 2", "1 exited 0", "4 exited 2"]


def test_a_recreated_container_has_the_volumes_of_the_one_before(either):
    either.write("compose.yaml", STORES)
    script = """
    export COMPOSE_PROJECT_NAME=shop
    eval "$(sdocker as-docker ./bin)"
    docker run --name base lab/busybox sh -c 'mkdir /data; echo seed > /data/seed'
    docker commit -c 'VOLUME /data' base with-volume > /dev/null
    docker volume ls -q > before
    VERSION=1 docker compose up -d
    docker exec shop-db-1 sh -c 'echo one > /data/rows; echo two > /anonymous/rows'
    for version in 2 3; do VERSION=$version docker compose up -d; done
    docker compose restart
    docker exec shop-db-1 sh -c 'echo $VERSION; cat /data/seed /data/rows /anonymous/rows'
    docker compose up -d --renew-anon-volumes; docker exec shop-db-1 ls /data
    docker compose down; docker rm base > /dev/null; docker rmi with-volume > /dev/null
    docker volume ls -q | diff - before
    """
    assert either.job(script, "-c2 --mem=2G") == ["3", "seed", "one", "two", "seed"]


VOLUMES = """
services:
  db: {image: lab/busybox, command: sleep 600, network_mode: none, volumes: ["rows:/rows"]}
  backup: {image: lab/busybox, command: sleep 600, network_mode: none, volumes: ["rows:/rows"]}
  reader: {image: lab/busybox, command: sleep 600, network_mode: none, volumes: ["rows:/rows:ro"]}
  cache: {image: lab/busybox, command: sleep 600, network_mode: none, volumes: ["common:/common"]}
volumes: {rows: {}, common: {external: true}}
"""


def test_only_one_job_at_a_time_writes_to_a_projects_volume(either):
    either.write("compose.yaml", VOLUMES)
    prelude = 'export COMPOSE_PROJECT_NAME=shop; eval "$(sdocker as-docker ./bin)"\n'
    either.out("sdocker volume create common")
    holder = "docker compose up -d && docker exec shop-db-1 sh -c 'echo first > /rows/a' && echo holding; sleep 600"
    first = either.batch(prelude + holder, "--mem=1G --output=first")
    either.wait_for("holding", "first")
    second = """
    docker compose up -d db 2> refusal || echo refused
    docker compose up -d reader cache; docker exec shop-reader-1 cat /rows/a
    docker run --rm --network none -v shop_rows:/rows lab/busybox sh -c 'echo chosen >> /rows/a'
    docker compose -p other up -d db; docker exec other-db-1 ls /rows
    """
    assert either.job(prelude + second, "--mem=1G") == ["refused", "first"]
    assert f"the volume shop_rows is in use by job {first} on node1" in either.read("refusal")
    either.out(f"scancel --signal=KILL {first}")
    either.wait_job(first)
    later = "docker compose up -d db; docker exec shop-db-1 cat /rows/a"
    assert either.job(prelude + later, "--mem=1G") == ["first", "chosen"]
