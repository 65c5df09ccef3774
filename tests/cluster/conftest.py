"""Every test here runs on the lab, and fails if it leaves anything behind or drains a node."""

import functools
import re
import secrets
import shutil
import subprocess

import pytest
from lab import build, cleanup, cluster, driving, nodes, overrides
from lab.settings import IN_VM, NODES, STATE

# One node, so that a test knows where to look. `ON=` lifts that.
SETUP = """
sbatch() { command sbatch ${ON---nodelist=node1} "$@"; }
salloc() { command salloc ${ON---nodelist=node1} "$@"; }
# Without --quiet, srun's stderr would depend on whether the last job's epilog had ended.
srun() { command srun --quiet ${ON---nodelist=node1} "$@"; }
"""


@functools.cache
def _needs_mpi(path):
    return path.parent.name == "cluster" and bool(re.search("openmpi|mpich", path.read_text()))


def pytest_collection_modifyitems(items):
    """Idle workers take tests from the end of a queue, so at its start those of MPI stay on one lab."""
    items.sort(key=lambda item: not _needs_mpi(item.path))


# bcrypt of "secret"
ACCOUNT = "ada:$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW\n"


def _missing(store, images):
    return [name for name in images if not any(store.glob(f"names/*{name.replace('/', '+')}*"))]


@pytest.fixture(scope="session", autouse=True)
def lab():
    if not nodes.init_pid("node1"):
        pytest.exit("the lab is down; run the tests with `scripts/lab test`", returncode=1)
    yield
    cleanup.await_sweep()


@pytest.fixture(scope="module", autouse=True)
def lab_images(request, lab):
    """The MPI images take a lab a minute of CPU, so it gets them only for a file that names one of the MPIs."""
    names = build.IMAGES if _needs_mpi(request.path) else build.SMALL_IMAGES
    cluster.add_images(names)
    return names


@pytest.fixture(autouse=True)
def users(lab_images):
    # Otherwise a test would get a line on stderr if it happened to be the first to use an image on a node.
    for node in NODES:
        if missing := _missing(nodes.path(node, "/var/cache/sdocker/sdocker-node-images"), lab_images):
            nodes.admin(node, "sdocker", "inspect", *missing)
    made = []

    def make(name, setup=""):
        made.append(driving.User(name, f"test-{secrets.token_hex(4)}", SETUP + setup))
        return made[-1]

    yield make
    driving.cancel_jobs()
    for user in made:
        for process in user.background:
            process.kill()
            process.wait()
        shutil.rmtree(user.files)
        shutil.rmtree(user.files.parent / ".local/share/sdocker", ignore_errors=True)
        shutil.rmtree(user.files.parent / "sdocker-output", ignore_errors=True)
    try:
        cleanup.settle()
    except AssertionError:
        # A drained node or a control's container should fail one test, and not hang all the later ones.
        for node in ("node1", "node2"):
            subprocess.run(nodes.command(["sh", "-c", "docker ps -aq | xargs -r docker rm -f"], node, "root"))
        subprocess.run(nodes.command(["scontrol", "update", "nodename=node[1-2]", "state=resume"], user="root"))
        raise


@pytest.fixture
def user(users):
    return users("user1")


@pytest.fixture
def other(users):
    return users("user2")


@pytest.fixture
def docker(users):
    """A user with plain Docker, for the controls."""
    return users("docker1")


@pytest.fixture
def root(users):
    return users("root")


@pytest.fixture
def direct(users):
    return users("docker1", "export SDOCKER_MODE=direct")


@pytest.fixture
def alone(users, lab_images):
    """A user with no range and no Docker, on nodes that no admin has set up. Their store has the lab's images."""
    template = STATE / "home/.store"
    for name in _missing(template, lab_images):
        nodes.admin("node1", "env", "SDOCKER_STORE=/home/.store", "sdocker", "tag", name, name)
    user = users("user2", "export SDOCKER_STORE=$PWD/.store")
    subprocess.run(["cp", "--archive", "--link", template, user.files / ".store"], check=True)
    subprocess.run(["chown", "--recursive", f"{user.uid}:{user.uid}", user.files / ".store"], check=True)
    with overrides.no_admin():
        yield user


@pytest.fixture(params=["site", "alone", "direct"])
def anyone(request):
    """A user with sdockerd, one with no admin, and one in direct mode."""
    user = request.getfixturevalue("user" if request.param == "site" else request.param)
    user.mode = request.param
    return user


@pytest.fixture(params=["site", "alone"])
def either(request):
    """A user whose job has a keeper: with sdockerd, and with no admin."""
    user = request.getfixturevalue("user" if request.param == "site" else request.param)
    user.mode = request.param
    return user


@pytest.fixture
def without_docker():
    driving.service("stop", "dockerd")
    yield
    driving.service("start", "dockerd")


@pytest.fixture
def own_images():
    """For a test whose users leave images."""
    yield
    driving.cancel_jobs()
    cleanup.settle()
    for node in ("node1", "node2"):
        if tags := cleanup.private_tags(node):
            nodes.admin(node, "docker", "rmi", "--force", *tags)


@pytest.fixture(scope="module")
def servers():
    if IN_VM:
        pytest.skip("the virtual machine has only the small images")
    with open(build.servers(), "rb") as archive:
        nodes.admin("node1", "docker", "import", f"--change={build.PATH}", "-", "test/servers", stdin=archive)
    yield "test/servers"
    nodes.admin("node1", "docker", "rmi", "test/servers")


@pytest.fixture
def private_registry(root):
    """At node1:5001, with one image that needs the login ada:secret."""
    name = f"node1:5001/private/{secrets.token_hex(4)}:1"
    root.write("accounts", ACCOUNT)
    settings = "REGISTRY_HTTP_ADDR=node1:5001 REGISTRY_AUTH=htpasswd REGISTRY_AUTH_HTPASSWD_REALM=lab "
    settings += "REGISTRY_AUTH_HTPASSWD_PATH=accounts REGISTRY_STORAGE_FILESYSTEM_ROOTDIRECTORY=$PWD/data"
    server = root.start(f"{settings} docker-registry serve /lab/node/etc/registry.yml &> log & echo up; cat; kill $!")
    driving.until(lambda: "listening" in root.read("log"), "the registry")
    with overrides.image(name, f"echo {name} > /version"):
        root.out(f"export DOCKER_CONFIG=$PWD; docker login -u ada -p secret node1:5001; docker push {name}")
    yield name
    server.finish()


@pytest.fixture
def clients():
    """A directory for PYTHONPATH on the nodes, with docker-py, Testcontainers and workflow engines."""
    if not (STATE / "share/clients").exists():
        shutil.copytree(build.docker_clients(), STATE / "share/clients")
    return "/lab/clients"


@pytest.fixture(scope="module")
def apptainer():
    """Its command. It is only ever given local files."""
    if not shutil.which("micromamba"):
        pytest.skip("there is no micromamba to fetch Apptainer from conda-forge")
    program = build.apptainer() / "env/bin/apptainer"
    if not nodes.path("node1", program).exists():
        nodes.path("node1", program.parents[2]).mkdir(parents=True, exist_ok=True)
        subprocess.run(["cp", "-a", program.parents[1], nodes.path("node1", program.parents[2])], check=True)
    return f"env PATH={program.parent}:/usr/bin APPTAINER_DISABLE_CACHE=1 apptainer --silent"
