"""The part of the benchmark that counts what one node asks of the file server and of Slurm's controller."""

import collections
import contextlib
import re
import subprocess

from . import build, driving, host, nodes, overrides

RANKS = 8
# For the requests with which a job ends.
PAUSE = "sleep 3"
# With no admin the installation is on the file server too. Here it stands for one in the user's home.
SHARED = {"home": "/home/", "installation": "/opt/sdocker/", "Python": "/usr/lib/python3", "slurm.conf": "/etc/slurm/"}
READS = ("read", "pread64")


def _requests():
    """The controller's count of each kind of request."""
    counts = re.findall(r"(REQUEST_\w+) .*count:(\d+)", nodes.admin("node1", "sdiag").partition("by user")[0])
    return collections.Counter({name: int(count) for name, count in counts})


@contextlib.contextmanager
def _traced(strace, daemons, output):
    """Follows every process that these daemons start. Each gets a file, so that no call is split over two lines."""
    pids = [f"--attach={driving.service('pid', name).strip()}" for name in daemons]
    argv = [strace, "-ff", "-y", "-s0", f"--trace=%file,getdents64,{','.join(READS)}", f"--output={output}", *pids]
    script = 'echo $$; exec "$@"'
    command = nodes.command(["sh", "-c", script, "sh", *map(str, argv)], user="root")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as tracer:
        pid = tracer.stdout.readline().strip()
        for _ in daemons:
            tracer.stdout.readline()
        try:
            yield
        finally:
            nodes.admin("node1", "kill", pid)
            tracer.stdout.read()


def _count(lines, top):
    """Returns the calls that name a path below `top`, the different paths among them, and the KiB that were read."""
    calls, paths, size = 0, set(), 0
    for line in lines:
        name, _, arguments = line.partition("(")
        if name in (*READS, "getdents64"):
            if re.match(rf"\d+<{top}", arguments):
                size += max(0, int(line.rpartition(" = ")[2].split()[0].replace("?", "0")))
        elif found := re.search(rf'"({top}[^"]*)"', arguments):
            calls += 1
            paths.add(found[1])
    return calls, len(paths), size // 1024


def _measure(bench, title, command, daemons):
    strace, traces = bench.program(build.measuring_tools(), "strace"), f"/tmp/{title.replace(' ', '-')}"
    step = f"srun -w node1 -n{RANKS} --gres=gpu:4 {command}"
    bench.user.out(f"{step}; {PAUSE}")
    nodes.admin("node1", "mkdir", traces)
    before = _requests()
    with _traced(strace, daemons, f"{traces}/trace"):
        bench.user.out(f"{step}; {PAUSE}")
    asked = _requests() - before
    lines = [line for path in nodes.path("node1", traces).iterdir() for line in path.read_text().splitlines()]
    host.run("rm", "-r", nodes.path("node1", traces))
    cells = ("{} / {} / {}".format(*_count(lines, top)) for top in SHARED.values())
    print(f"{title:14}" + "".join(f"{cell:>22}" for cell in cells), flush=True)
    return asked


def calls(bench):
    print(f"\n{RANKS} ranks on a node with all of its GPUs, from a store: calls / paths / KiB read")
    print(" " * 14 + "".join(f"{name:>22}" for name in SHARED))
    native = _measure(bench, "no container", "true", ["slurmd"])
    ours = "sdocker run --rm own true"
    asked = {"with sdockerd": _measure(bench, "with sdockerd", ours, ["slurmd", "sdockerd"])}
    with overrides.no_admin():
        asked["with no admin"] = _measure(bench, "with no admin", ours, ["slurmd"])
    for title, requests in asked.items():
        print(f"requests to the controller {title}, beyond srun's own: {dict(requests - native) or 'none'}")
