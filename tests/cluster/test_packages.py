"""The .deb and the .rpm, in place of the lab's own installation on node2."""

import contextlib

import pytest
from lab import driving

pytestmark = pytest.mark.slow
BUILD = "PIP_NO_INDEX=1 PIP_FIND_LINKS=/lab/wheels /opt/sdocker/bin/python /lab/source/scripts/package"
INSIDE = "ON=-wnode2 srun --gres=gpu:1 --container-image=lab/debian"
TASK = f"{INSIDE} sh -c 'echo up; read x; nvidia-smi -L'"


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
