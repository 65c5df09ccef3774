"""Clusters that are set up otherwise than the lab."""

import contextlib
import json
import re
from pathlib import Path

import pytest
from lab import driving, nodes, overrides

RUN = "sdocker run --rm lab/debian"
GPUS = f"{RUN} sh -c 'nvidia-smi -L | wc -l'"


def failed_checks(report):
    return [
        each for each in json.loads(report)["findings"] if each["status"] == "fail" or "Slurm doesn't" in each["detail"]
    ]


@contextlib.contextmanager
def slurmd_of_node2(root, prepare, start, undo):
    driving.service("stop", "slurmd", node="node2")
    try:
        root.out(
            f"set -e; {prepare}; cd /; {start} -D &> /var/log/lab/slurmd.log & echo $! > /run/lab/slurmd.pid", "node2"
        )
        driving.service("restart", "sdockerd", node="node2")
        yield
    finally:
        driving.cancel_jobs()
        driving.service("stop", "slurmd", node="node2")
        root.out(undo, "node2")
        driving.service("restart", "slurmd", "sdockerd", node="node2")


def test_configless_slurm(user, root):
    stack, line = "/etc/slurm/plugstack.conf", "required /usr/local/lib/sdocker/spank_sdocker.so program=/opt/sdocker"
    with (
        overrides.replaced(stack, None),
        overrides.replaced("/usr/local/lib/sdocker/installed.json", None),
        overrides.reconfigured(
            "/etc/slurm/slurm.conf", lambda text: text + "SlurmctldParameters=enable_configless\n", "slurmctld"
        ),
    ):
        root.out("sdocker admin install")
        assert root.out(f"cat {stack}").startswith(line)
        driving.service("restart", "slurmctld")
        undo = "mv /etc/slurm.away /etc/slurm; rm -rf /run/slurm/conf /var/spool/slurmd/conf-cache"
        with slurmd_of_node2(root, "mv /etc/slurm /etc/slurm.away", "setsid slurmd --conf-server node1", undo):
            assert (
                user.out("ON=-wnode2 srun --gres=gpu:2 --container-image=lab/debian nvidia-smi -L").count("GPU-") == 2
            )
            assert failed_checks(root.run("sdocker doctor --json", "node2").stdout) == []
            assert "plugstack" not in root.out("sdocker admin install; test ! -e /etc/slurm", "node2")
            root.out("rm /run/slurm/conf/plugstack.conf", "node2")
            assert f"on the controller:\n  {line}" in root.out("sdocker admin install --dry-run", "node2")


def test_slurm_under_a_prefix(user, root):
    """With no prolog's record and no device filter, the keeper has to ask the controller."""
    prepare = """mkdir -p /opt/slurm/{bin,sbin}; mv /etc/slurm /opt/slurm/etc; cp /usr/sbin/slurmd /opt/slurm/sbin
    mv /usr/bin/{scontrol,squeue,sinfo,sattach} /opt/slurm/bin; cp /opt/slurm/etc/cgroup.conf /opt/slurm
    sed -i /ConstrainDevices/d /opt/slurm/etc/cgroup.conf; sed -i 's|/etc/slurm/||' /opt/slurm/etc/plugstack.conf
    sed -i '2i exit 0' /etc/sdocker/prolog"""
    undo = """mv /opt/slurm/cgroup.conf /opt/slurm/etc; mv /opt/slurm/etc /etc/slurm; mv /opt/slurm/bin/* /usr/bin
    sed -i 's|^include |&/etc/slurm/|' /etc/slurm/plugstack.conf; rm -r /opt/slurm; sed -i 2d /etc/sdocker/prolog"""
    with slurmd_of_node2(root, prepare, "SLURM_CONF=/opt/slurm/etc/slurm.conf setsid /opt/slurm/sbin/slurmd", undo):
        assert user.out(f"ON=-wnode2 srun --gres=gpu:2 env -u SLURM_STEP_GPUS {GPUS}") == "2"
        report = root.run("sdocker doctor --json", "node2").stdout
        assert failed_checks(report) == [] and "built for Slurm" in report
        assert "/opt/slurm/etc/plugstack.conf.d/sdocker.conf" in root.out("sdocker admin install --dry-run", "node2")


def test_a_user_whom_only_a_job_can_look_up(user, root):
    root.write("nss.c", (driving.PROGRAMS / "nss_job.c").read_text())
    root.out("gcc -shared -fPIC -o /usr/lib/libnss_job.so.2 nss.c", "node2")
    with contextlib.ExitStack() as stack:
        stack.callback(root.out, "rm /usr/lib/libnss_job.so.2", "node2")
        for path in ("/etc/passwd", "/etc/group"):
            others = re.sub(r"(?m)^(user1|project):.*\n", "", nodes.path("node2", path).read_text())
            stack.enter_context(overrides.replaced(path, others, "node2"))
        stack.enter_context(
            overrides.replaced("/etc/nsswitch.conf", "passwd: job files\ngroup: job files\nhosts: files\n", "node2")
        )
        assert root.run("id 2001", "node2").returncode == 1
        show = (
            f"{RUN} sh -c 'echo $HOME $(id -un) $(id -Gn)'; sdocker run --rm -u 0 lab/debian wc -l /proc/self/uid_map"
        )
        user.write("show", show)
        assert user.out("ON=-wnode2 srun sh show") == "/home/user1 user1 user1 project\n2 /proc/self/uid_map"


def test_a_job_in_slurms_user_namespace(user, root):
    root.program("job_namespace.py")
    pid = user.start("srun --gres=gpu:1 sh -c 'echo pid $$; sleep 600'").expect(r"pid (\d+)")[1]
    script = f"""set -e; cd {user.directory}; {GPUS}; sdocker run --rm lab/debian touch made; ls made
    sdocker run --name c -u 0 lab/busybox sh -c 'touch /f; chown 7 /f'; sdocker commit c mine > /dev/null
    sdocker run --rm -u 0 mine stat -c %u /f"""
    user.write("script", script)
    assert root.out(f"python3 job_namespace.py {pid} bash {user.directory}/script") == "1\nmade\n7"
    user.refused(f"srun unshare --user --map-current-user {RUN} true", "user namespace")


@pytest.mark.skipif("autofs" not in Path("/proc/filesystems").read_text(), reason="this kernel has no autofs")
def test_autofs(users, root):
    user = users("user1", "export SDOCKER_STORE=/auto/store")
    user.out("mkdir data store; echo found > data/f")
    root.write("map", f"* -fstype=bind :{user.directory}/&\n")
    root.write("master", f"/auto file:{root.directory}/map --timeout=600\n")
    # The kernel knows the daemon by its process group, and ours has no number inside the node.
    daemon = root.start("echo pid $$; exec setsid automount --foreground --verbose --dont-check-daemon $PWD/master")
    pid = daemon.expect(r"pid (\d+)")[1]

    def mounted():
        return root.out("grep -c ' /auto/' /proc/self/mountinfo || true") != "0"

    def expire():
        driving.until(lambda: root.out(f"kill -USR1 {pid}") or not mounted(), "the automounts to expire")

    try:
        daemon.expect("mounted indirect on /auto")
        user.out("sdocker tag lab/busybox stored")
        for flag in ("-v /auto/data:/auto/data", "-v /auto:/auto"):
            expire()
            assert user.out(f"srun sdocker run --rm {flag} stored cat /auto/data/f") == "found"
        for flag in ("-v /auto/data:/auto/data", "-v /auto:/auto"):
            job = user.start(
                f"srun sdocker run --rm {flag} lab/busybox sh -c 'cat /auto/data/f; read x; cat /auto/data/f'"
            )
            job.expect("found")
            expire()
            job.type("\n")
            assert job.expect("found") and job.finish() == 0
    finally:
        driving.cancel_jobs()
        root.out(f"kill {pid}")
