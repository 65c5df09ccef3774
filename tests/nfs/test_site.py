"""The .deb on a machine with systemd, cgroup v2 and AppArmor, whose user's home is on NFS with root squash.

`scripts/lab vm nfs` runs these in order, on a Slurm of one node. The home's second mount stands for another node.
"""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest
from lab.driving import PATIENCE, Stream, until
from lab.settings import CACHE, CHECKOUT, IN_VM

from slurm_docker.admin import layout

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not IN_VM, reason="it changes the whole machine")]
INSTALL = f"dpkg --install {CHECKOUT}/dist/*.deb"
RUN = "srun sdocker run"
CONFINE = "aa-exec -p restricted --"
SLURM = """
ClusterName=site
SlurmctldHost=localhost
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=512
MpiDefault=none
MessageTimeout=100
KillWait=40
ReturnToService=2
SlurmdParameters=config_overrides
PrologFlags=Contain
NodeName=localhost CPUs=8 RealMemory=4096
PartitionName=main Nodes=ALL Default=YES
"""
HOOKS = "Prolog=/etc/sdocker/prolog\nEpilog=/etc/sdocker/epilog\n"
# As an unconfined program on Ubuntu 24.04: it may do all but make a user namespace, and loses this profile to another.
RESTRICTED = """
abi <abi/4.0>,
profile restricted flags=(attach_disconnected, mediate_deleted) {
    capability, network, unix, mount, remount, umount, pivot_root, ptrace, signal, mqueue, io_uring,
    /{,**} rwlkm,
    /** pix,
}
"""


def command(script, home):
    if home is None:
        return ["bash", "-ec", script]
    env = [f"HOME={home}", f"SDOCKER_STORE={home}/store", "USER=ada", "PATH=/usr/bin:/usr/sbin"]
    user = ["setpriv", "--reuid=ada", "--regid=ada", "--init-groups"]
    return [*user, "env", "--ignore-environment", f"--chdir={home}", *env, "bash", "-ec", script]


def run(script, home=None):
    """Runs it as the user if it is given their home, and otherwise as root."""
    return subprocess.run(command(script, home), input="", capture_output=True, text=True, timeout=PATIENCE * 2)


def out(script, home=None):
    done = run(script, home)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout.strip()


@contextlib.contextmanager
def waiting(options, home):
    """A container that must outlast the `with` block."""
    script = f"{RUN} {options} sh -ec 'echo mine > /note; echo up; read line; cat /note'"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command(script, home), **pipes) as process:
        task = Stream(process, process.stdout.fileno())
        task.expect("up\n")
        yield
        task.type("\n")
        assert task.expect("mine") and task.finish() == 0, task.seen


def await_idle():
    until(lambda: not out("squeue --noheader"), "the jobs to end")


@pytest.fixture(scope="module")
def site(homes):
    """Returns the user's home, as each of the two mounts shows it."""
    views = [point / "ada" for point in homes]
    Path("/etc/hosts").write_text("127.0.0.1 localhost\n")
    Path("/etc/slurm/slurm.conf").write_text(SLURM + HOOKS)
    Path("/etc/slurm/cgroup.conf").write_text("ConstrainRAMSpace=yes\nConstrainSwapSpace=yes\nConstrainDevices=yes\n")
    # Debian's kernel doesn't know this setting, but the installer takes it as the sign of an Ubuntu.
    Path(layout.APPARMOR_SETTING).write_text("kernel.apparmor_restrict_unprivileged_userns = 1\n")
    out(f"hostname localhost; useradd --home-dir {views[0]} ada; install -d -m 700 -o ada -g ada /srv/homes/ada")
    image = next(CACHE.glob("busybox-*"))
    # Slurm's daemons can't listen on a machine whose only address is 127.0.0.1.
    out(f"tar -xf {image} -C /srv ./bin/busybox; /srv/bin/busybox ifconfig lo:1 127.0.0.2")
    out(f"{INSTALL}; systemctl enable --now sdockerd; systemctl restart munge slurmctld slurmd")
    out(f"sdocker import - busybox < {image}", views[0])
    return views


def test_a_container_runs_from_a_store_on_nfs_in_its_tasks_cgroup(site):
    assert "Permission denied" in run(f"ls {site[0]}").stderr
    script = "cat /proc/self/cgroup; sdocker run busybox cat /proc/self/cgroup"
    script += "; cat /proc/$(pgrep --oldest --exact sdocker-keeper)/cgroup"
    task, container, keeper = out(f"srun sh -ec '{script}'", site[0]).splitlines()
    assert task == container and task.startswith("0::/system.slice/") and "/step_extern/" in keeper
    assert out("srun --container-image=busybox readlink /bin/sh", site[1]) == "busybox"


def test_the_jobs_memory_limits_it(site):
    done = run("srun --mem=200M sdocker run busybox sh -c 'dd if=/dev/zero of=/dev/null bs=400M count=1'", site[0])
    assert done.returncode and "Out Of Memory" in done.stderr, done.stderr


def test_a_volume_on_nfs_is_filled_shared_and_guarded(site):
    with waiting("-u 0 -v data:/etc busybox", site[0]):
        assert "in use" in run("sdocker volume rm data", site[1]).stderr
        out(f"{RUN} -v data:/data busybox sh -c 'grep -c nobody /data/passwd > /data/count'", site[1])
    assert out(f"{RUN} -v data:/data busybox cat /data/count", site[0]) == "1"
    await_idle()
    assert out("sdocker volume rm data; ls -A store/volumes", site[1]) == "data"


def test_a_kept_container_on_nfs_goes_on_from_the_other_mount(site):
    count = "sh -c 'echo start >> /log; wc -l < /log'"
    assert out(f"{RUN} --keep --name dev busybox {count}", site[0]) == "1"
    assert out("srun sdocker start -a dev", site[1]) == "2"
    assert out("srun sdocker start -a dev", site[0]) == "3"
    with waiting("--keep --name busy busybox", site[0]):
        assert "in use by job" in run("sdocker rm -f busy", site[1]).stderr
    await_idle()
    assert out("sdocker rm dev busy >&2; ls -A store/kept", site[1]) == ""


def namespaces_on_ubuntu(home):
    """Returns that finding of a confined doctor, which reads Ubuntu's switch from a mount over the kernel's files."""
    switch = f'mount -t tmpfs none /proc/sys/kernel; echo 1 > {layout.APPARMOR_SWITCH}; exec "$@"'
    doctor = ["unshare", "--mount", "sh", "-ec", switch, "sh", *command(f"{CONFINE} sdocker doctor --json", home)]
    findings = json.loads(subprocess.run(doctor, stdout=subprocess.PIPE).stdout)["findings"]
    return next(each for each in findings if each["check"] == "namespaces")


def test_the_profile_gives_user_namespaces_to_the_shim_alone(site):
    subprocess.run(["apparmor_parser", "--replace"], input=RESTRICTED, text=True, check=True)
    out("unshare --user true", site[0])
    assert "Permission denied" in run(f"{CONFINE} unshare --user true", site[0]).stderr
    # Without sdockerd the keeper descends from the confined task.
    out("systemctl stop sdockerd; mv /run/sdocker /run/hidden")
    try:
        line = f"srun {CONFINE} sdocker run -u 0 busybox id -u"
        assert out(line, site[0]) == "0"
        out(f"apparmor_parser --remove {layout.PROFILE}")
        assert "can't make a user namespace" in run(line, site[0]).stderr
        found = namespaces_on_ubuntu(site[0])
        assert found["status"] == "fail" and "AppArmor" in found["detail"], found
        out(found["fix"])
        out(f"ls -d {layout.LOADED_PROFILE}", site[0])
        assert out(line, site[0]) == "0"
    finally:
        await_idle()
        out("rm -rf /run/sdocker; mv /run/hidden /run/sdocker; systemctl start sdockerd")


def test_an_upgrade_restarts_the_daemon_and_spares_a_running_container(site):
    daemon = "systemctl is-active --quiet sdockerd; systemctl show --value --property MainPID sdockerd"
    before = out(daemon)
    with waiting("busybox", site[0]):
        out(INSTALL)
        assert out(daemon) != before
    assert out(f"{RUN} busybox echo later", site[0]) == "later"


def test_a_purge_leaves_nothing(site):
    await_idle()
    assert out("sinfo --noheader --list-reasons") == ""
    # What a user has made in /var/tmp is theirs.
    search = "find /etc /usr /var /run -path /var/tmp -prune -o -iname '*sdocker*' -prune -print"
    assert {"/var/cache/sdocker", "/run/sdocker", layout.PROFILE} < set(out(search).split())
    Path("/etc/slurm/slurm.conf").write_text(SLURM)
    out("dpkg --purge sdocker; systemctl restart slurmctld slurmd")
    assert set(out(search).split()) == {"/etc/sdocker-lab-vm", str(CACHE.parent)}
    assert out("dpkg --verify slurm-wlm-basic-plugins | grep plugstack || true") == ""
    assert run("pgrep -f bin/[s]dockerd").stdout == ""
    assert out("srun echo plain", site[0]) == "plain"
