"""An upgrade in place from the released version, under a running job."""

import json

import pytest
from lab import cleanup, driving, nodes, overrides, releases
from lab.settings import CHECKOUT

pytestmark = [
    pytest.mark.skipif(not releases.is_available(), reason=f"the checkout lacks commit {releases.RELEASED}"),
    pytest.mark.usefixtures("own_images"),
]

# Each container ends with a status of its own, by which its audit line is known.
SCRIPT = r"""
set -eo pipefail
srun() { command srun --quiet --overlap --ntasks=1 "$@"; }
after() { until [ -e $1 ]; do sleep 0.1; done; }
status() { "$@" && echo "status 0" || echo "status $?"; }
here="--container-mounts=. --container-workdir=$PWD"

srun --gres=gpu:1 sdocker run lab/debian sh -c \
    'nvidia-smi -L > gpu-before; until [ -e end-task ]; do sleep 0.1; done; nvidia-smi -L; exit 11' & task=$!
srun --container-image=lab/busybox --container-name=busy $here sh -c \
    'echo first > /tmp/f; touch busy; until [ -e end-busy ]; do sleep 0.1; done; exit 12' & busy=$!
sdocker run -d --name detached -e OWN=variable lab/busybox sh -c \
    'trap "echo stopped; exit 13" TERM; echo logged; touch detached; while :; do sleep 0.1; done' > id
status srun --container-image=lab/busybox --container-name=idle --container-save=./saved.sqsh sh -c \
    'echo kept > /tmp/f; echo saved > /tmp/g; exit 14'
status sdocker run --name ended lab/busybox sh -c 'echo $SITE; exit 15'
sdocker tag lab/busybox mine:v1
after gpu-before; after busy; after detached
echo started; after upgraded

echo "# all"
sdocker ps -a --filter name=detached --filter name=ended --filter name=idle --filter name=busy \
    --format '{{.Names}} {{.State}}' | sort
echo "# task"
touch end-task; status wait $task
echo "# detached"
sdocker logs detached
sdocker exec detached sh -c 'echo $OWN $SITE'
sdocker inspect --format '{{.Id}} {{.State.Status}} {{.Config.Image}}' detached
sdocker stop detached; sdocker wait detached; sdocker logs --tail 1 detached; sdocker rm detached
echo "# idle"
status srun --container-name=idle sh -c 'cat /tmp/f; exit 16'
echo "# busy"
srun --container-name=busy:exec sh -c 'cat /tmp/f; echo joined >> /tmp/f'
touch end-busy; status wait $busy
status srun --container-name=busy sh -c 'cat /tmp/f; exit 17'
echo "# ended"
sdocker wait ended
echo "# images"
status sdocker run --rm mine:v1 sh -c 'echo $SITE; exit 18'
status srun --container-image=./saved.sqsh sh -c 'cat /tmp/g; exit 19'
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


def test_a_job_goes_on_through_an_upgrade(user):
    policy = releases.full_policy().replace("[environment]\n", '[environment]\nSITE = "site"\n')
    audit = nodes.path("node1", "/var/log/sdocker/audit.log")
    with overrides.policy(policy), releases.installed():
        job = user.batch(SCRIPT + "echo finished", "--gres=gpu:1 --error=errors")
        driving.until(
            lambda: "started" in user.read("out") or not user.run(f"squeue --noheader --jobs={job}").stdout,
            lambda: f"the containers: {user.read('errors')}",
        )
        assert user.read("out").splitlines() == ["status 14", "site", "status 15", "started"], user.read("errors")
        old_lines = audit.read_text()

        releases.pip_install_checkout()
        works_or_says(user, "sdocker", "restart sdockerd")
        releases.activate()
        user.write("upgraded", "")
        works_or_says(user, releases.client(), "the site installed")

        lines = user.wait_job(job).partition("started\n")[2].splitlines()
        (gpu,) = user.read("gpu-before").splitlines()
        assert gpu.startswith("GPU 0")
        assert lines == [
            *("# all", "busy running", "detached running", "ended exited", "idle exited"),
            *("# task", gpu, "status 11"),
            *("# detached", "logged", "variable site", f"{user.read('id').strip()} running lab/busybox"),
            *("detached", "13", "stopped", "detached"),
            *("# idle", "kept", "status 16"),
            *("# busy", "first", "status 12", "first", "joined", "status 17"),
            *("# ended", "15"),
            *("# images", "site", "status 18", "saved", "status 19"),
            "finished",
        ], user.read("errors")

        cleanup.settle()
        assert nodes.path("node1", "/etc/sdocker/config.toml").read_text() == policy
        assert old_lines and audit.read_text().startswith(old_lines)
        entries = [entry for entry in map(json.loads, audit.read_text().splitlines()) if entry["job"] == int(job)]
        assert sorted(entry["result"] for entry in entries) == [f"exit {status}" for status in range(11, 20)]
        assert len({entry["container"] for entry in entries}) == len(entries)
        assert {entry["user"] for entry in entries} == {user.name}
