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
