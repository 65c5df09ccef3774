"""Archives, images, volumes, networks and builds in Docker's API, and the clients that need them."""

import pytest

# It has docker-py.
PYTHON = "/opt/sdocker/bin/python"
# Docker's own command, and not the link to ours.
WITH_OUR_SOCKET = 'eval "$(sdocker as-docker ./bin)"; rm bin/docker\n'
COMMANDS = r"""
try() { "$@" > /dev/null 2>&1 && echo "status 0" || echo "status $?"; }
mkdir -p in/sub; echo a > in/a; echo b > in/sub/b; ln -s a in/link; ln in/a in/hard; chmod 640 in/a
docker volume create --label team=a shelf
docker create --name box --network none -e A=1 -l team=a -v shelf:/shelf lab/busybox sleep 600 > id
docker cp -q in box:/new; docker cp -q in/a box:/shelf; docker start box
docker exec box sh -c 'mkdir /real; ln -s /real /abs; rm /bin/vi'
docker cp -q in/. box:/abs; docker cp -q -L in/link box:/copy
docker exec box sh -c 'find /new /real /copy /shelf | sort; stat -c "%a %h" /new/a'
docker cp -q box:/abs/sub got; docker cp -q box:/abs link; docker cp -q -L box:/abs followed
find got followed | sort; readlink link; docker cp box:/new/sub - | tar -t
try docker cp box:/absent .; try docker cp in box:/copy; try docker cp in/a box:/absent/
docker diff box | grep -E 'new|real|/vi$' | sort

docker commit -m note -c 'ENV B=2' box test/made:1 > id; docker tag test/made:1 test/made:2
docker inspect -f '{{.RepoTags}} {{.Comment}} {{.Config.Cmd}} {{.Config.Labels}}' test/made:1
docker images --filter label=team=a --format '{{.Repository}}:{{.Tag}}' | sort
docker history --format '{{.Comment}}' test/made:1 | sed -n 1p
docker save test/made:2 > saved; try docker rmi $(cat id); docker rmi test/made:1 test/made:2 | grep Untagged
docker load -q < saved; docker run --rm --network none test/made:2 sh -c 'echo $A $B; cat /new/a'
tar -c -C in . | docker import -c 'LABEL team=b' - > id; docker images -q --filter dangling=true -f label=team=b | wc -l
docker image prune -f --filter label=team=c | grep -c -i deleted || true
docker image prune -f --filter label=team=b | grep -c -i "deleted: $(cat id)"; try docker inspect $(cat id)
docker rmi test/made:2 > id

docker volume ls --filter label=team=a -q; try docker volume rm shelf; docker rm -f box; docker volume rm shelf
try docker volume inspect shelf; docker volume create --label team=a > id
docker volume prune -f --filter label=team=a | grep -c $(cat id)
docker network create --label team=a --internal --subnet 10.99.0.0/24 one > id; try docker network create one
docker network create --label team=a --internal two > id; docker network ls -f label=team=a --format '{{.Name}}'
docker run -d --name box --network two lab/busybox sleep 600 > id
docker network connect --alias other --ip 10.99.0.7 one box
docker run --rm --network one lab/busybox nslookup -type=a other. | grep -o '10\.99\.0\.7'
docker network inspect -f '{{range .Containers}}{{.Name}} {{.IPv4Address}}{{end}} {{.Internal}}' one
try docker network rm one; docker network disconnect one box; docker network rm one; docker rm -f box
docker network prune -f --filter label=team=a; try docker system df
"""
COMPOSE = """
name: shop
services:
  web:
    image: lab/busybox
    command: sh -c 'echo served > /data/index.html; echo listening; exec httpd -f -h /data'
    volumes: [data:/data]
    ports: ["80"]
    healthcheck: {test: wget -qO- localhost, interval: 0.5s}
  worker:
    image: lab/busybox
    command: sh -c 'wget -qO- web; exec sleep $$LIFE'
    environment: {LIFE: "${LIFE:-600}"}
    depends_on: {web: {condition: service_healthy}}
volumes:
  data:
"""
TESTCONTAINERS = """
import os, urllib.request
from testcontainers.core.config import testcontainers_config as settings
from testcontainers.core.container import DockerContainer
from testcontainers.core.network import Network
from testcontainers.core.wait_strategies import LogMessageWaitStrategy

# Otherwise it would pull its reaper from Docker Hub, or take the default gateway for Docker's host.
assert settings.ryuk_disabled and not os.path.exists("/.dockerenv")
with Network() as network:
    web = DockerContainer("lab/busybox", command="sh -c 'echo listening; exec httpd -f -h /www'")
    web.with_network(network).with_network_aliases("web").with_exposed_ports(80)
    web.with_copy_into_container(b"served", "/www/index.html").waiting_for(LogMessageWaitStrategy("listening"))
    other = DockerContainer("lab/debian", command="sleep 600").with_network(network)
    other.with_volume_mapping(settings.ryuk_docker_socket, "/var/run/docker.sock", "rw")
    other.with_volume_mapping("/usr/bin/docker", "/usr/bin/docker").with_volume_mapping("/usr/bin/busybox", "/busybox")
    with web, other:
        print(urllib.request.urlopen(f"http://{web.get_container_host_ip()}:{web.get_exposed_port(80)}").read().decode())
        print(other.exec("/busybox wget -qO- web").output.decode())
        print(other.exec(["docker", "exec", web.get_container_id(), "cat", "/www/index.html"]).output.decode())
"""


def test_dockers_command_gives_dockers_results(alone, docker):
    ours = alone.job(WITH_OUR_SOCKET + COMMANDS)
    assert len(ours) > 50 and ours == docker.job(COMMANDS)


def test_archives_logins_and_refusals(private_registry, alone):
    alone.program("store_client.py")
    checks = ["archives", "refusals", "registry"]
    script = f"HOME=$PWD PRIVATE={private_registry} sdocker as-docker {PYTHON} store_client.py {' '.join(checks)}"
    assert alone.job(script) == checks


@pytest.mark.slow
def test_compose_needs_no_docker_on_the_node(without_docker, alone):
    alone.write("compose.yaml", COMPOSE)
    script = """
    eval "$(sdocker as-docker ./bin)"
    docker compose up -d --wait
    docker compose ps --format '{{.Service}} {{.State}} {{.Health}}'; docker ps --format '{{.Names}}' | sort
    echo copied > page; docker compose cp page web:/data/; docker compose exec -T worker wget -qO- web/page
    docker compose cp web:/data/index.html .; cat index.html; docker exec shop-web-1 cat /data/page
    busybox wget -qO- localhost:$(docker compose port web 80 | cut -d: -f2)
    docker compose logs worker | grep -o served
    LIFE=0 docker compose up --exit-code-from worker | grep -o 'worker-1 .*served'
    docker compose down; docker volume ls -q; docker compose run --rm -T --no-deps web cat /data/page < /dev/null
    docker compose down -v; docker ps -aq; docker volume ls -q; docker network ls -q -f type=custom
    """
    assert alone.job(script, "-c2 --mem=2G") == [
        *("web running healthy", "worker running ", "shop-web-1", "shop-worker-1"),
        *("copied", "served", "copied", "served", "served", "worker-1  | served", "shop_data", "copied"),
    ]


@pytest.mark.slow
def test_testcontainers_needs_no_docker_on_the_node(without_docker, alone, clients):
    alone.write("check.py", TESTCONTAINERS)
    script = f"PYTHONPATH={clients} sdocker as-docker python3 check.py; sdocker ps -aq"
    assert alone.job(script, "-c2 --mem=2G") == ["served"] * 3


@pytest.mark.slow
def test_clients_build_into_the_store(private_registry, users):
    user = users("user1", "export HOME=$PWD SDOCKER_STORE=$PWD/store")
    user.program("store_client.py")
    script = f"""
    {WITH_OUR_SOCKET}
    PRIVATE={private_registry} {PYTHON} store_client.py builds
    mkdir app; echo copied > app/file; printf 'FROM lab/busybox\\nCOPY file /\\nCMD cat /file' > app/Other
    docker run --rm $(docker build -q -f app/Other app)
    echo '{{name: shop, services: {{app: {{build: {{context: app, dockerfile: Other}}}}}}}}' > compose.yaml
    docker compose build >&2; docker compose run --rm -T app < /dev/null
    sdocker images --format '{{{{.Repository}}}}' 'shop*'
    docker compose down --rmi local; sdocker images -q 'shop*'
    """
    assert user.job(script, "-c2 --mem=3G") == ["builds", "copied", "copied", "shop-app"]
