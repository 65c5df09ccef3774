"""`sdocker doctor`."""

import contextlib
import json
import re

import pytest
from lab import driving, nodes, overrides, versions
from lab.settings import SUITE


def doctor(user, launch=""):
    done = user.run(f"{launch} sdocker doctor --json")
    report = json.loads(done.stdout)
    assert done.returncode == (not report["ok"])
    assert all(finding["fix"] for finding in report["findings"] if finding["status"] != "ok")
    return {finding["check"]: finding for finding in report["findings"]}


def test_doctor_on_a_healthy_node(user):
    found = doctor(user)
    expected = {"docker-group": "warn", "isolation": "skip"}
    if SUITE == "bookworm":
        # Its squashfuse and its Docker are old.
        expected |= {"squashfs": "warn", "engine": "warn"}
    assert {name: each["status"] for name, each in found.items() if each["status"] != "ok"} == expected
    assert {"docker", "cgroups", "devices", "gres", "driver", "squashfs", "plugin", "prolog", "epilog"} <= set(found)
    assert {"namespaces", "stores", "network", "changes", "ranges", "engine", "mpi"} <= set(found)
    assert "docker1" in found["docker-group"]["detail"] and "570.86.15" in found["driver"]["detail"]
    assert "fix: " in user.out("sdocker doctor")


def test_doctor_proves_isolation_in_a_job(anyone):
    found = doctor(anyone, "srun --gres=gpu:1")
    assert found["isolation"]["status"] == "ok" and found["isolation"]["detail"].endswith("GPUs: /dev/nvidia2")
    assert found["mode"]["detail"].startswith({"alone": "user"}.get(anyone.mode, anyone.mode) + " mode")
    assert [each for each in found.values() if each["status"] == "fail"] == []


def test_doctor_gives_a_user_with_no_admin_the_lines_to_ask_for(alone):
    with contextlib.ExitStack() as stack:
        for path in ("/dev/fuse", "/dev/net/tun", "/usr/bin/skopeo"):
            stack.enter_context(overrides.replaced(path, None))
        found = doctor(alone, "SDOCKER_WORK_DIR=/dev/shm")
    assert found["squashfs"]["fix"] == "modprobe fuse; chmod 666 /dev/fuse"
    assert found["network"]["fix"] == "modprobe tun; chmod 666 /dev/net/tun"
    assert "micromamba install -c conda-forge skopeo" in found["stores"]["fix"]
    assert re.fullmatch(r"usermod --add-subuids (\d+-\d+) --add-subgids \1 user2", found["ranges"]["fix"])
    assert "memory" in found["changes"]["detail"] and "prolog" not in found
    assert [each for each in found.values() if each["status"] == "fail"] == []


def test_doctor_says_who_can_do_without_user_namespaces(user, docker):
    for who, status in ((user, "fail"), (docker, "warn")):
        who.program("no_userns.c")
        found = doctor(who, "setpriv --no-new-privs ./no_userns")
        assert found["namespaces"]["status"] == status
        assert found["mode"]["detail"].startswith("direct mode") == (who is docker)


@pytest.mark.parametrize(
    ("path", "old", "new", "check", "status"),
    [
        ("/etc/slurm/cgroup.conf", "Devices=yes", "Devices=no", "devices", "warn"),
        ("/etc/slurm/slurm.conf", "proctrack/cgroup", "proctrack/linuxproc", "cgroups", "fail"),
        ("/etc/slurm/slurm.conf", "Epilog=", "#", "epilog", "warn"),
        ("/etc/slurm/gres.conf", "AutoDetect=nvml", "Name=gpu File=/dev/nvidia[0-3]", "gres", "warn"),
        ("/etc/slurm/gres.conf", "AutoDetect=nvml", "Name=gpu File=/dev/nvidia[0-7]", "gres", "fail"),
        ("/etc/slurm/plugstack.conf", "include", "required spank_pyxis.so\ninclude", "plugin", "fail"),
        ("/etc/cdi/nvidia.yaml", "570.86.15", "550.1.2", "cdi", "warn"),
        ("/lab/gpu/toolkit", "1.17.8", "1.16.0", "toolkit", "fail"),
        ("/etc/sdocker/config.toml", '#socket = "/var/run', 'socket = "/nowhere', "docker", "fail"),
        ("/etc/sdocker/config.toml", "\n[mounts]", '\n[mounts]\nsite = [{ source = "/datsets" }]', "config", "warn"),
        ("/etc/sdocker/config.toml", "#files = []", 'files = ["/dev/pts"]', "site-devices", "warn"),
        ("/etc/sdocker/config.toml", "#route", "rout", "config", "fail"),
    ],
)
def test_doctor_finds_faults(root, path, old, new, check, status):
    if check == "cdi":
        versions.require_cdi()
    text = new if check == "gres" else nodes.path("node1", path).read_text().replace(old, new)
    with overrides.replaced(path, text, mode=0o755):
        # Only direct mode needs Docker, and has it run the toolkit's hooks.
        assert doctor(root, "SDOCKER_MODE=direct" if check in ("toolkit", "docker") else "")[check]["status"] == status


def test_doctor_fails_while_sdockerd_is_stopped(root):
    driving.service("stop", "sdockerd")
    try:
        assert doctor(root)["mode"]["status"] == "fail"
    finally:
        driving.service("start", "sdockerd")


def test_doctor_finds_a_plugin_for_another_slurm(root):
    root.out(
        "cp -r /usr/include/slurm .; sed -i -E 's/(define SLURM_VERSION_NUMBER) .*/\\1 0x170b00/' slurm/slurm_version.h"
    )
    root.refused("sdocker admin install --slurm-include .", "23.11")
    root.out("sdocker admin install --root stage --slurm-include .")
    with overrides.replaced(
        "/etc/slurm/plugstack.conf", f"required {root.directory}/stage/usr/local/lib/sdocker/spank_sdocker.so"
    ):
        assert "built for Slurm 23.11" in doctor(root)["plugin"]["detail"]


def test_the_gpu_test_compares_and_says_what_it_could_not_run(user):
    user.refused("srun sdocker doctor --gpu-test", "needs a job with an NVIDIA GPU")
    report = json.loads(user.out("srun --gres=gpu:2 sdocker doctor --gpu-test --json"))
    found = {each["check"]: (each["status"], each["detail"]) for each in report["findings"]}
    assert found["nvml"][0] == found["others"][0] == "ok" and found["nvml"][1].count("GPU-") == 2
    assert found["kernel"][0] == "skip" and "cuInit" in found["kernel"][1]
    assert user.out("ls -A") == ""


def test_the_doctor_finds_a_node_without_the_plugin(user):
    try:
        with overrides.replaced("/etc/slurm/plugstack.conf.d/sdocker.conf", None, "node2"):
            driving.service("restart", "slurmd", node="node2")
            done = user.run("sdocker doctor --all-nodes")
    finally:
        driving.cancel_jobs()
        driving.service("restart", "slurmd", node="node2")
    assert done.returncode == 1 and done.stdout.split()[:2] == ["ok", "node1"]
    assert "fail  node2         it lacks the plugin" in done.stdout
