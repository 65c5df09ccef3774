"""How tests drive the lab: scripts as its users, background jobs, terminals, and temporary changes."""

import contextlib
import fcntl
import json
import os
import pty
import re
import select
import shutil
import struct
import subprocess
import termios
import textwrap
import time
from pathlib import Path

from . import cgroups, nodes
from .settings import CHECKOUT, NODES, STATE, USERS

# Only ever a limit on hanging. An emulated machine can raise it.
PATIENCE = float(os.environ.get("SDOCKER_LAB_PATIENCE", "90"))
PROGRAMS = CHECKOUT / "tests/cluster/programs"


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.05)
    return result


def without_sruns_lines(errors):
    """srun may report a task's failure before it has passed on the task's own words."""
    return re.sub(r"(?m)^srun: error: .* Exited with exit code \d+\n", "", errors)


class Stream:
    """The output of something that runs in the background."""

    def __init__(self, process, fd):
        self.process, self.fd, self.seen, self.position = process, fd, "", 0

    def _more(self):
        assert select.select([self.fd], [], [], PATIENCE)[0], f"no more output after {self.seen!r}"
        try:
            data = os.read(self.fd, 65536)
        except OSError:
            data = b""
        self.seen += data.decode(errors="replace")
        return bool(data)

    def expect(self, pattern):
        while not (match := re.compile(pattern).search(self.seen, self.position)):
            assert self._more(), f"the output ended without {pattern!r}: {self.seen!r}"
        self.position = match.end()
        return match

    def type(self, text):
        os.write(self.process.stdin.fileno() if self.process.stdin else self.fd, text.encode())

    def resize(self, rows, columns):
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def finish(self):
        if self.process.stdin:
            self.process.stdin.close()
        while self._more():
            pass
        return self.process.wait(PATIENCE)


class User:
    """Runs bash scripts on a node, in a directory of the test's own."""

    def __init__(self, name, directory, setup=""):
        self.name, self.uid, self.setup = name, USERS.get(name, 0), setup
        self.directory = f"/home/{name}/{directory}"
        self.files = STATE / self.directory.lstrip("/")
        self.files.mkdir(parents=True)
        os.chown(self.files, self.uid, self.uid)
        self.background = []

    def _command(self, script, node):
        return nodes.command(["bash", "-c", f"cd {self.directory}; {self.setup}\n{script}"], node, self.name)

    def run(self, script, node="node1", input=""):
        text = isinstance(input, str)
        return subprocess.run(
            self._command(script, node), input=input, capture_output=True, text=text, timeout=PATIENCE * 2
        )

    def out(self, script, node="node1", input=""):
        done = self.run(script, node, input)
        assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done.stdout.strip()

    def refused(self, script, *words):
        """Status 125, the cause, a hint, and no traceback."""
        done = self.run(script)
        assert done.returncode == 125, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
        assert "sdocker: error: " in done.stderr and "sdocker: hint: " in done.stderr, done.stderr
        assert "Traceback" not in done.stderr and all(word in done.stderr for word in words), done.stderr
        return done.stderr

    def start(self, script, node="node1"):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.background.append(process := subprocess.Popen(self._command(script, node), **pipes))
        return Stream(process, process.stdout.fileno())

    def terminal(self, script):
        master, slave = pty.openpty()
        fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        command = ["setsid", "--ctty", "--wait", *self._command(script, "node1")]
        self.background.append(process := subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave))
        os.close(slave)
        return Stream(process, master)

    def batch(self, script, options=""):
        """Submits a script, and returns the job's id. Its output goes to the file `out`."""
        return self.out(
            f"sbatch --parsable --output=out --open-mode=append {options}", input=f"#!/bin/bash\n{script}\n"
        )

    def job(self, script, options=""):
        """Runs a batch script that must succeed at every line, and returns the lines of its stdout."""
        self.write("job", f"#!/bin/bash\nset -eo pipefail\n{textwrap.dedent(script)}\nprintf finished")
        self.wait_job(self.out(f"sbatch --parsable --output=out --error=errors {options} job"))
        assert self.read("out").endswith("finished"), self.read("out") + self.read("errors")
        return self.read("out").removesuffix("finished").splitlines()

    def read(self, name):
        path = self.files / name
        return path.read_text() if path.exists() else ""

    def wait_for(self, text, name="out"):
        return until(lambda: text in self.read(name) and self.read(name), lambda: f"{text!r} in {self.read(name)!r}")

    def wait_job(self, job):
        until(lambda: not self.run(f"squeue --noheader --jobs={job}").stdout, f"job {job} to end")
        return self.read("out")

    def write(self, name, content, mode=0o644):
        path = self.files / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        os.chown(path, self.uid, self.uid)
        path.chmod(mode)

    def program(self, source, compiler="gcc", name=None):
        """Puts one of the tests' programs into the directory, compiled on a node."""
        if not source.endswith(".c"):
            shutil.copy(PROGRAMS / source, self.files)
            return
        built = STATE / "home" / f".{compiler}-{source}-{(PROGRAMS / source).stat().st_mtime_ns}"
        if not built.exists():
            with open(PROGRAMS / source) as text:
                nodes.admin(
                    "node1", compiler, "-O2", "-Wall", "-Werror", "-xc", "-", "-o", f"/home/{built.name}", stdin=text
                )
        shutil.copy(built, self.files / (name or source.removesuffix(".c")))


def service(action, *names, node="node1"):
    return nodes.admin(node, "lab-service", action, *names).strip()


@contextlib.contextmanager
def replaced(path, content, node="node1", mode=0o644):
    """A node's file with other content for a while, or with None, absent."""
    file = nodes.path(node, path)
    kept = file.with_name(f".{file.name}.kept")
    existed = os.path.lexists(file)
    if existed:
        file.rename(kept)
    try:
        if content is not None:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(content)
            file.chmod(mode)
        yield
    finally:
        file.unlink(missing_ok=True)
        if existed:
            kept.rename(file)


def policy(text):
    return replaced("/etc/sdocker/config.toml", text)


@contextlib.contextmanager
def reconfigured(path, edit, daemon="slurmd"):
    """node1 with a daemon restarted on an edited file."""
    file = nodes.path("node1", path)
    try:
        with replaced(path, edit(file.read_text() if file.exists() else "")):
            service("restart", daemon)
            yield
            cancel_jobs()
    finally:
        service("restart", daemon)


def cancel_jobs():
    def jobs():
        return nodes.admin("node1", "squeue", "--noheader", "--format=%A").split()

    if found := jobs():
        subprocess.run(nodes.command(["scancel", *found], user="root"), capture_output=True)
        until(lambda: not jobs(), "the jobs to end")


def _listing(node, directory):
    path = nodes.path(node, directory)
    return [f"{node}:{directory}/{name}" for name in os.listdir(path)] if path.exists() else []


def standing(node="node1"):
    """The names, by their IDs, of the containers that an idle node has: blank sandboxes, and those that hold images."""
    found = {}
    data = json.loads(nodes.path(node, "/etc/docker/daemon.json").read_text()).get("data-root", "/var/lib/docker")
    for path in nodes.path(node, f"{data}/containers").glob("*/config.v2.json"):
        with contextlib.suppress(OSError, ValueError):
            container = json.loads(path.read_text())
            name, status = container["Name"][1:], nodes.path(node, f"/proc/{container['State']['Pid']}/status")
            is_blank = name.startswith("sdocker-0-") and "CapEff:\t0000000000000000" not in status.read_text()
            if container["State"]["Running"] and (is_blank or name.startswith("sdocker-hold-")):
                found[container["ID"]] = name
    return found


def await_full_pool(node="node1"):
    """For a test that ends dockerd. Killed halfway through a create, Docker leaves a directory that it never lists."""

    def is_full():
        directories = nodes.path(node, "/var/lib/docker/containers").iterdir()
        return (
            sum(name.startswith("sdocker-0-") for name in standing(node).values()) == 4
            and all((each / "config.v2.json").exists() for each in directories)
            and not nodes.admin(node, "docker", "ps", "--quiet", "--filter=status=created").strip()
        )

    until(is_full, "the sandboxes and the holds to start")


def containers(node="node1"):
    """Docker's names for those that are or were some job's."""
    listed = nodes.admin(node, "docker", "ps", "--all", "--format={{.Names}} {{.State}}").splitlines()
    names = [line.split()[0] for line in listed if not re.match(r"sdocker-(0|hold)-.* created", line)]
    return sorted({*names} - {*standing(node).values()})


def _marks(node):
    """What the paths of the standing containers' directories, mounts and cgroups have in them."""
    ids = [*standing(node)]
    layers = [nodes.path(node, f"/var/lib/docker/image/overlay2/layerdb/mounts/{each}/mount-id") for each in ids]
    with contextlib.suppress(FileNotFoundError):
        ids += [path.read_text() for path in layers]
    return ids


def leftovers():
    """Containers, volumes, state, files, mounts and cgroups."""
    found = []
    for node in NODES:
        for directory in (
            "/var/lib/docker/containers",
            "/var/lib/docker/sdocker/containers",
            "/var/lib/docker/sdocker/unpacked",
            "/var/lib/sdocker/containers",
            "/var/lib/sdocker/calls",
            "/run/sdocker/jobs",
            "/run/sdocker/ended",
            "/run/sdocker/exec",
            "/run/sdocker/cgroups",
            "/run/sdocker/engines",
            "/var/cache/sdocker/engines",
        ):
            found += _listing(node, directory)
        found += [entry for entry in _listing(node, "/var/lib/docker/volumes") if len(entry.rpartition("/")[2]) == 64]
        mounts = Path(f"/proc/{nodes.init_pid(node)}/mountinfo").read_text().splitlines()
        found += [line for line in mounts if re.search(r" /(var/lib/docker/\S|var/lib/sdocker|run/sdocker)", line)]
    for hierarchy, top in cgroups.tops().items():
        # Slurm 24.11 leaves an empty step_extern in the v1 freezer after about 1 in 25 jobs of plain `srun true`.
        slurms = r"step_(?!extern)\w+" if hierarchy == "freezer" else r"job_\d+|s[0-9A-Z]{13}"
        found += [path for path, _, _ in os.walk(top) if re.search(rf"/({slurms}|[0-9a-f]{{64}})$", path)]
    marks = [mark for node in NODES for mark in _marks(node)]
    return [entry for entry in found if not any(mark in entry for mark in marks)]


def _ends_of_logs():
    """The lab, and its logs with it, may be gone by the time that someone reads the failure."""
    paths = [nodes.path(node, f"/var/log/lab/{name}.log") for node in NODES for name in ("slurmd", "sdockerd")]
    return "".join(f"\n{path}:\n{path.read_text(errors='replace')[-3000:]}" for path in paths if path.exists())


def settle():
    """Waits until nothing is left of any job, and checks that no node was drained."""
    until(lambda: not leftovers(), lambda: f"these to go: {leftovers()}")
    reasons = nodes.admin("node1", "sinfo", "--noheader", "--list-reasons", "--format=%N: %E")
    assert not reasons, f"drained: {reasons}{_ends_of_logs()}"


@contextlib.contextmanager
def image(name, script="", changes=(), base="lab/busybox", node="node1"):
    """An image made by running `script` as root in another."""
    built = nodes.admin(
        node, "docker", "run", "--detach", "--network=none", base, "sh", "-ec", script or "true"
    ).strip()
    assert nodes.admin(node, "docker", "wait", built).strip() == "0"
    nodes.admin(
        node, "docker", "commit", '--change=CMD ["sh"]', *(f"--change={change}" for change in changes), built, name
    )
    nodes.admin(node, "docker", "rm", built)
    try:
        yield name
    finally:
        until(lambda: not containers(node), "the containers to go")
        nodes.admin(node, "docker", "rmi", "--force", name)


def private_tags(node="node1"):
    """Docker's tags for what sdocker keeps for single users."""
    tags = nodes.admin(node, "docker", "images", "--format={{.Repository}}:{{.Tag}}").split()
    return [tag for tag in tags if re.match(r"sdocker\.invalid/\d", tag)]


@contextlib.contextmanager
def devices(*kind):
    """node1 with other simulated devices."""
    try:
        nodes.admin("node1", "lab-devices", *kind)
        yield
    finally:
        cancel_jobs()
        until(lambda: not containers(), "the containers to go")
        nodes.admin("node1", "lab-devices", "none")


def has_containerd_store():
    return "containerd" in nodes.admin("node1", "docker", "info", "--format={{.DriverStatus}}")


@contextlib.contextmanager
def no_standing_containers():
    """For a control that lists all of Docker's containers."""
    with contextlib.ExitStack() as stack:
        for node in NODES:
            stack.enter_context(replaced("/etc/sdocker/config.toml", "[docker]\nspare_containers = false", node))
        until(lambda: not any(map(standing, NODES)), "the idle containers to go")
        yield


def route(name):
    return policy(f'[gpus]\nroute = "{name}"')


def slurm_release():
    return nodes.admin("node1", "sinfo", "-V").split()[1]


def docker_version():
    text = nodes.admin("node1", "docker", "version", "--format={{.Server.Version}}")
    return tuple(map(int, text.split(".")[:2]))


def has_unprunable_pulls():
    return has_containerd_store() and docker_version() < (27, 4)


def require_prunable_pulls():
    import pytest

    if has_unprunable_pulls():
        pytest.skip("with the containerd store, Docker can prune a cancelled pull from 27.4 on")


def routes():
    """The ways for a driver to get in that this lab's Docker has."""
    return ["cdi"] * (docker_version() >= (25, 0)) + ["hook", "binds"]


def require_cdi():
    import pytest

    if "cdi" not in routes():
        pytest.skip("Docker has CDI from version 25 on")


def require_slurm(release, feature):
    import pytest

    if slurm_release() < release:
        pytest.skip(f"Slurm has {feature} from {release} on")


def require_mpich_across_nodes():
    import pytest

    if re.search(r"Version:\s+4\.0\.", nodes.admin("node1", "mpichversion")):
        pytest.skip("in the lab, MPICH 4.0 hangs in MPI_Finalize across nodes, also without containers")
