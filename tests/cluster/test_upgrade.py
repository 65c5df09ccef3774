"""An upgrade in place from the released version, on a node that was drained."""

import json

import pytest
from lab import cleanup, driving, nodes, overrides, releases
from lab.settings import CHECKOUT

pytestmark = [
    pytest.mark.skipif(not releases.is_available(), reason=f"the checkout lacks commit {releases.RELEASED}"),
    pytest.mark.usefixtures("own_images"),
]

BEFORE = """
sdocker tag lab/busybox mine:v1
srun --container-image=lab/busybox --container-save=./saved.sqsh sh -c 'echo saved > /tmp/g'
"""
AFTER = """
sdocker run --rm mine:v1 sh -c 'echo $SITE'
srun --container-image=./saved.sqsh cat /tmp/g
"""


def works_or_says(user, sdocker, advice):
    done = user.run(f"srun {sdocker} run lab/busybox echo ok")
    works, says = (done.returncode, done.stdout) == (0, "ok\n"), done.returncode == 125 and advice in done.stderr
    assert works or says, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert "Traceback" not in done.stderr


def test_a_file_that_the_release_saved(user):
    user.write("saved.sqsh", (CHECKOUT / "tests/unit/fixtures/v1/saved.sqsh").read_bytes())
    assert user.out("srun sdocker run ./saved.sqsh") == "tiny"
    plan = json.loads(user.out("srun sdocker run --dry-run --json ./saved.sqsh"))
    assert (plan["command"], plan["workdir"]) == (["/app/tiny", "default"], "/app")
    assert plan["env"]["GREETING"] == "hello there"


def test_the_policy_the_audit_log_and_private_images_outlast_an_upgrade(user, other):
    policy = releases.full_policy().replace("[environment]\n", '[environment]\nSITE = "site"\n')
    audit = nodes.path("node1", "/var/log/sdocker/audit.log")
    with overrides.policy(policy), releases.installed():
        user.job(BEFORE)
        driving.until(lambda: not nodes.admin("node1", "docker", "ps", "--all", "--quiet"), "the node to drain")
        assert any("/mine:v1" in tag for tag in cleanup.private_tags())
        old_lines = audit.read_text()

        releases.pip_install_checkout()
        works_or_says(user, "sdocker", "restart sdockerd")
        releases.activate()
        works_or_says(user, releases.client(), "the site installed")

        assert "mine" not in other.out("sdocker images")
        before = audit.read_text()
        assert user.job(AFTER) == ["site", "saved"]
        assert not any("/mine:v1" in tag for tag in cleanup.private_tags())
        cleanup.settle()
        assert nodes.path("node1", "/etc/sdocker/config.toml").read_text() == policy
        assert old_lines and audit.read_text().startswith(old_lines)
        new_lines = [*map(json.loads, audit.read_text().removeprefix(before).splitlines())]
        assert [(line["user"], line["result"]) for line in new_lines] == [(user.name, "exit 0")] * 2
        assert new_lines[0].keys() == json.loads(old_lines.splitlines()[-1]).keys()
