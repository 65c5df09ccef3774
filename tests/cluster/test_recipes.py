"""The scripts of docs/recipes.md, as they stand. Images of Debian's packages have the names of the public ones."""

import re
import shutil

import pytest
from lab import build, nodes, overrides
from lab.settings import CHECKOUT, NODES

pytestmark = pytest.mark.slow
RECIPES = dict(re.findall(r"^## (.*?)\n.*?```sh\n(.*?)```", (CHECKOUT / "docs/recipes.md").read_text(), re.S | re.M))
# As the public image's does, it makes a database only in an empty directory.
POSTGRES = """
ln -s /usr/lib/postgresql/*/bin /pg; install -d /run/postgresql
cat > /entrypoint <<'END'
#!/bin/bash -e
[ -s $PGDATA/PG_VERSION ] || /pg/initdb -N -A scram-sha-256 -U postgres --pwfile <(echo "$POSTGRES_PASSWORD")
exec "$@"
END
chmod 755 /entrypoint
"""


@pytest.fixture
def user(users):
    return users("user1", "ON=")


def submit(user, title):
    user.write("job.sh", RECIPES[title])
    return user.out("sbatch --parsable --output=out job.sh")


def output(user, title):
    user.write("job.sh", RECIPES[title])
    assert user.run("sbatch --wait --output=out job.sh").returncode == 0, user.read("out")
    return user.read("out")


@pytest.fixture
def science(user):
    """In the user's store. Debian builds PyTorch without libuv."""
    shutil.copy(build.science(), user.files / "science.tar")
    user.out(f"sdocker import -c '{build.PATH}' -c 'WORKDIR /workspace' -c 'ENV USE_LIBUV=0' science.tar science")


def test_every_recipe_has_a_test():
    source = (CHECKOUT / "tests/cluster/test_recipes.py").read_text()
    assert len(RECIPES) == 9 and [title for title in RECIPES if f'user, "{title}")' not in source] == []


def test_pytorch_and_jupyter(user, science):
    user.out("sdocker tag science pytorch/pytorch; sdocker tag science quay.io/jupyter/scipy-notebook")
    assert output(user, "PyTorch on several nodes").count("counts 4 ranks") == 4
    (user.files / "out").unlink()
    submit(user, "Jupyter")
    text = user.wait_for("127.0.0.1")
    place, token = re.search(r"ssh -L \d+:(\S+)", text)[1], re.search(r"token=\w+", text)[0]
    assert "train.py" in user.out(f"busybox wget -qO- 'http://{place}/api/contents?{token}'", "node2")


def test_build_then_run(user):
    user.out("sdocker tag lab/debian debian")
    assert output(user, "Build, then run").endswith("hello from the image\n")


def test_mpi(user):
    user.program("world.c", "mpicc.openmpi", "app")
    for node in NODES:
        nodes.admin(node, "docker", "tag", "lab/openmpi", "my-mpi")
    try:
        assert "size 4 sum 6" in output(user, "MPI")
    finally:
        for node in NODES:
            nodes.admin(node, "docker", "rmi", "my-mpi")


def test_database_and_compose(user, servers):
    user.setup += "\nON=--nodelist=node1"
    settings = ["ENV PGDATA=/var/lib/postgresql/data", 'ENTRYPOINT ["/entrypoint"]', 'CMD ["/pg/postgres"]']
    with overrides.image("postgres:17", POSTGRES, [*settings, "STOPSIGNAL SIGINT"], base=servers):
        for count in (1, 2):
            assert re.search(rf"-\n +{count}\n", output(user, "A database beside a job"))
    with overrides.image("redis", base=servers):
        assert re.search(r"worker-1 +\| 1\n", output(user, "Compose"))


def test_a_development_environment(user):
    shutil.copy(build.ssh_server(), user.files / "dev.tar")
    user.out(f"sdocker import -c '{build.PATH}' -c 'ENV OF_IMAGE=yes' dev.tar my-dev")
    proxy = re.search(r"ProxyCommand ssh LOGIN_NODE (.*)", (CHECKOUT / "docs/recipes.md").read_text())[1]
    settings = ["IdentityFile key", "UserKnownHostsFile known", "StrictHostKeyChecking accept-new", "BatchMode yes"]
    user.write("ssh.conf", "\n".join([f"ProxyCommand sh -c {proxy}", *settings]))
    user.out("ssh-keygen -q -t ed25519 -N '' -f key; mkdir -p ~/.ssh; cp key.pub ~/.ssh/authorized_keys")
    try:
        for node in ("node1", "node2"):
            user.setup += f"\nON=--nodelist={node}"
            job = submit(user, "A development environment that lasts")
            user.wait_for(f"dev is ready on {node}")
            shown = user.out("ssh -F ssh.conf -tt dev 'tty; echo $OF_IMAGE; nvidia-smi -L; hostname >> /opt/nodes'")
            assert re.match(r"/dev/pts/\d+\s+yes\s+GPU 0", shown)
            user.out("scp -F ssh.conf dev:/opt/nodes nodes")
            # This is the lab's registry, reached from inside.
            request = "GET /v2/ HTTP/1.0\r\n\r\n"
            assert user.out("ssh -F ssh.conf -W node1:5000 dev", input=request).startswith("HTTP/1.0 ")
            user.out(f"scancel {job}")
            user.wait_job(job)
    finally:
        shutil.rmtree(user.files.parent / ".ssh")
    assert user.read("nodes") == "node1\nnode2\n"


def test_many_sandboxes(alone, clients):
    user = alone
    user.setup += f"\nexport PYTHONPATH={clients}"
    user.out("sdocker tag lab/debian debian")
    assert output(user, "An evaluation with many sandboxes") == "40 of 40 passed\n"


def test_snakemake(user, clients):
    user.write("snakemake", f'#!/bin/sh\nPYTHONPATH={clients} exec python3 -m snakemake "$@"', 0o755)
    user.setup += "\nPATH=$PWD:$PATH"
    user.out("sdocker tag lab/debian debian")
    output(user, "Snakemake")
    assert "Debian" in user.read("a.txt") and user.read("a.txt") == user.read("b.txt")
