"""How tests drive the lab: scripts as its users, background jobs and terminals."""

import fcntl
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

from . import nodes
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


def _await_steps(job):
    """Waits up to a second for the job's slurmstepds to remove their sockets. Polling squeue takes much more CPU."""
    for _ in range(20):
        if not any(any(nodes.path(node, "/var/spool/slurmd").glob(f"node?_{job}.*")) for node in NODES):
            return
        time.sleep(0.05)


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
        def has_ended():
            _await_steps(job)
            return not self.run(f"squeue --noheader --jobs={job}").stdout

        until(has_ended, f"job {job} to end")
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


def cancel_jobs():
    def jobs():
        return nodes.admin("node1", "squeue", "--noheader", "--format=%A").split()

    if found := jobs():
        subprocess.run(nodes.command(["scancel", *found], user="root"), capture_output=True)
        until(lambda: not jobs(), "the jobs to end")
