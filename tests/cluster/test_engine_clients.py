"""Programs that talk to Docker's socket, on the job's own."""

import json
import shutil

import pytest
from lab import build
from lab.settings import STATE

pytestmark = pytest.mark.slow
JOB = "srun --mem=3G -c2"
CLIENTS = """
import docker
from testcontainers.community.redis import RedisContainer

gpus = [docker.types.DeviceRequest(count=-1, capabilities=[["gpu"]])]
print(docker.from_env().containers.run("test/servers", "nvidia-smi -L", device_requests=gpus, remove=True).decode())
with RedisContainer("test/servers").with_command("redis-server --protected-mode no") as server:
    server.get_client().set("key", "stored")
    print(server.get_client().get("key").decode())
"""
WORKFLOW = """
version 1.0
task shout {
    input { File text }
    command <<< tr a-z A-Z < ~{text} >>>
    output { String loud = read_string(stdout()) }
    runtime { docker: "lab/debian" }
}
"""


@pytest.fixture
def user(users):
    if not (STATE / "share/clients").exists():
        shutil.copytree(build.docker_clients(), STATE / "share/clients")
    return users("user1", "export PYTHONPATH=/lab/clients")


def test_docker_py_and_testcontainers(user, servers):
    user.write("clients.py", CLIENTS)
    lines = user.out(f"{JOB} --gres=gpu:1 sdocker with-docker --image {servers} python3 clients.py").splitlines()
    assert lines[0].startswith("GPU 0") and lines[-1] == "stored"


def test_miniwdl(user):
    user.write("shout.wdl", WORKFLOW)
    user.write("words", "on swarm")
    result = user.out(f"{JOB} sdocker with-docker --image lab/debian python3 -m WDL run shout.wdl text=words")
    assert json.loads(result)["outputs"] == {"shout.loud": "ON SWARM"}


def test_an_mpi_image_is_built_and_run_on_two_nodes(user):
    user.program("world.c", "mpicc.openmpi", "app")
    user.write("Dockerfile", "FROM lab/openmpi\nCOPY app /usr/local/bin/")
    user.out(f"{JOB} sdocker build -q -t solver .")
    launch = "ON= srun -N2 -n4 --mpi=pmix"
    assert user.out(f"{launch} sdocker run solver app") == user.out(f"OMPI_MCA_btl_tcp_if_include=eth0 {launch} ./app")
