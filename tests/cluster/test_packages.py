"""The .deb and the .rpm, in place of the lab's own installation on node2, and the wheel in a user's home."""

import contextlib

import pytest
from lab import build, driving, host, overrides

pytestmark = pytest.mark.slow
BUILD = "PIP_NO_INDEX=1 PIP_FIND_LINKS=/lab/wheels /opt/sdocker/bin/python /lab/source/scripts/package"
INSIDE = "ON=-wnode2 srun --gres=gpu:1 --container-image=lab/debian"
TASK = f"{INSIDE} sh -c 'echo up; read x; nvidia-smi -L'"
HIDDEN = ("cc", "gcc", "squashfuse_ll", "mksquashfs", "unsquashfs", "tar2sqfs", "skopeo", "slirp4netns", "zstd")
HELLO = r"""
mkdir -p package/{DEBIAN,usr/bin}
printf 'Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: lab\nDescription: hello\n' > package/DEBIAN/control
printf '#!/bin/sh\necho hello from $(id -un)\n' > package/usr/bin/hello
chmod 755 package/usr/bin/hello
dpkg-deb --root-owner-group --build package hello.deb
"""


@contextlib.contextmanager
def restoring(root, purge):
    try:
        yield
    finally:
        driving.cancel_jobs()
        root.out(f"{purge}; /opt/sdocker/bin/sdocker admin install", "node2")
        driving.service("restart", "sdockerd", "slurmd", node="node2")


def restart_from_the_package(root):
    """The nodes have no systemd, which the package's scripts would ask."""
    assert root.out("readlink -f $(command -v sdocker)", "node2") == "/usr/lib/sdocker/bin/sdocker"
    driving.service("restart", "sdockerd", node="node2")
    assert "/usr/lib/sdocker/bin/python" in root.out("ps -o args= $(lab-service pid sdockerd)", "node2")


def finish(task):
    task.type("\n")
    assert task.expect("GPU-") and task.finish() == 0


def test_the_packages_are_installed_upgraded_and_removed_under_running_jobs(user, root):
    root.out(f"{BUILD} --output old && {BUILD} --only deb --suffix +1 --output new", "node2")
    (before := user.start(TASK)).expect("up")
    with restoring(root, "dpkg --purge sdocker; rpm --erase sdocker; rm -rf /etc/sdocker"):
        root.out("dpkg --force-confnew --install old/*.deb; echo '# the site' >> /etc/sdocker/config.toml", "node2")
        restart_from_the_package(root)
        (during := user.start(TASK)).expect("up")
        finish(before)
        root.out("dpkg --install new/*.deb && grep 'the site' /etc/sdocker/config.toml && sdocker doctor", "node2")
        restart_from_the_package(root)
        assert user.out(f"{INSIDE} echo upgraded") == "upgraded"
        rotated = root.out("logrotate -f /etc/logrotate.d/sdocker; ls /var/log/sdocker", "node2")
        assert "audit.log.1" in rotated and "\\-\\-gpus" in root.out(
            "dpkg-deb -x new/*.deb x; zcat x/usr/share/man/man1/*"
        )
        root.out("dpkg --remove sdocker; ! ls -d /usr/lib/sdocker && ! ls /usr/local/lib/sdocker/*.so", "node2")
        finish(during)
        assert user.out("ON=-wnode2 srun echo plain") == "plain"

        root.out("rpm --install --nodeps old/*.rpm", "node2")
        restart_from_the_package(root)
        assert user.out(f"{INSIDE} echo rpm") == "rpm"
        root.out("rpm --erase sdocker; ! ls -d /usr/lib/sdocker && test -x /etc/sdocker/prolog", "node2")


def users_environment():
    """A conda environment, and the wheels that its pip would fetch. The nodes reach no network."""
    environment = build.users_environment() / "env"
    download = [environment / "bin/python", "-m", "pip", "download", "--only-binary=:all:", *build._requirements()]
    return environment, build.cached("users-wheels", download, lambda path: host.run(*download, "--dest", path))


def test_a_user_with_no_admin_installs_the_wheel_and_needs_nothing_of_the_nodes(alone, root):
    environment, wheels = users_environment()
    host.run("cp", "--archive", environment, alone.files / "sdocker")
    host.run("cp", "--archive", wheels, alone.files / "wheels")
    root.out(f"""set -e; cp -r /lab/source .; cd source
        PIP_NO_INDEX=1 PIP_FIND_LINKS=/lab/wheels /opt/sdocker/bin/python -m pip wheel --no-deps --wheel-dir dist .
        cp dist/*.whl {alone.directory}; docker save lab/debian > {alone.directory}/debian.tar""")
    host.run("chown", "--recursive", f"{alone.uid}:{alone.uid}", alone.files)
    alone.out(HELLO)
    alone.setup += "\nexport SDOCKER_STORE=$PWD/new-store; PATH=$PWD/links:$PATH"
    with contextlib.ExitStack() as stack:
        for name in HIDDEN:
            stack.enter_context(overrides.replaced(f"/usr/bin/{name}", None))
        stack.enter_context(overrides.replaced("/usr/local/bin/sdocker", None))
        alone.out("sdocker/bin/python -m pip install --no-index --find-links wheels slurm_docker-*.whl")
        alone.out("mkdir links; ln -s $PWD/sdocker/bin/sdocker links; sdocker load -i debian.tar")
        done = alone.run("PYTHONHOME=/nowhere srun --gres=gpu:1 sdocker run lab/debian nvidia-smi -L")
        assert done.stdout.count("GPU-") == 1 and "unpacking" not in done.stderr, done.stderr
        script = "apt-get install --yes ./hello.deb >&2; hello"
        assert alone.out(f"srun sdocker/bin/sdocker run -u 0 lab/debian sh -ec '{script}'") == "hello from root"
        assert alone.job("sdocker run -d --name d lab/debian sleep 99 >&2; srun sdocker exec d echo up") == ["up"]
        assert alone.out("srun sdocker run --network bridge lab/debian ls /sys/class/net").split() != ["lo"]
        assert f"mounted with {alone.directory}/sdocker/bin/" in alone.out("srun --gres=gpu:1 sdocker doctor")
