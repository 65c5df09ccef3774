"""The `scripts/lab` command."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from . import bench, build, cluster, demo, nodes, soak, vm
from .settings import CHECKOUT, NAME, NODES, USERS, LabError, say, worker_lab


def _parser():
    parser = argparse.ArgumentParser(prog="scripts/lab", description="A two-node Slurm and Docker cluster.")
    # scripts/lab has taken it already, as the settings are read on import.
    parser.add_argument("--release", help="of Debian: bookworm, trixie (the default) or testing; it goes first")
    commands = parser.add_subparsers(dest="command", required=True)
    up = commands.add_parser("up", help="start the lab, and install the checkout's code in it")
    up.add_argument("--small", action="store_true", help="leave out the MPI images, until a test needs them")
    commands.add_parser("down", help="stop the lab and remove all but its cache")
    commands.add_parser("demo", help="show docker run leaking and sdocker run holding")
    commands.add_parser(
        "test", help="run the tests; --labs N runs them on N labs, and further arguments go to pytest", add_help=False
    )
    bench_parser = commands.add_parser("bench", help="measure against no container, Docker and Apptainer")
    bench_parser.add_argument("--only", action="append", choices=bench.PARTS, help="can be repeated")
    bench_parser.add_argument("--rounds", type=int, default=5, help="jobs for a median, tripled for some (default: 5)")
    bench_parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw the start times, as docs/start.svg has them"
    )
    soak_parser = commands.add_parser(
        "soak", help="run many mixed jobs with random cancels and crashes, and look for leaks"
    )
    soak_parser.add_argument("--jobs", type=int, default=2000)
    commands.add_parser(
        "vm", help="run `demo`, `test ...` or `nfs` in QEMU, with cgroup v2 and systemd", add_help=False
    )
    run = commands.add_parser("exec", help="run a command on a node, in the user's home")
    run.add_argument("--node", choices=list(NODES), default="node1")
    run.add_argument("--user", choices=[*USERS, "root"], default="user1")
    run.add_argument("argv", nargs=argparse.REMAINDER, metavar="-- CMD...")
    return parser


@contextlib.contextmanager
def _running(images=build.IMAGES):
    """The lab, left as it was found: up or down."""
    was_up = all(nodes.init_pid(node) for node in NODES)
    try:
        cluster.up(images)
        yield
    finally:
        if not was_up:
            cluster.down()


def _test(arguments):
    """The tests mostly wait for Slurm, so all of them run faster on several labs, even with few CPUs."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--labs", type=int, default=1 if arguments else 4)
    options, arguments = parser.parse_known_args(arguments)
    # With these, all would take more than CI's 25 minutes.
    arguments = arguments or ["-m", "not slow"]

    def on_other_labs(*words):
        return [
            subprocess.Popen([CHECKOUT / "scripts/lab", *words], env=os.environ | {"SDOCKER_LAB_NAME": name})
            for name in (worker_lab(NAME, number) for number in range(1, options.labs))
        ]

    with _running(build.SMALL_IMAGES):
        try:
            if any([lab.wait() for lab in on_other_labs("up", "--small")]):  # noqa: C419, as all must be waited for
                raise LabError("one of the labs did not start")
            workers = [f"--numprocesses={options.labs}", "--dist=worksteal"] * (options.labs > 1)
            return subprocess.run([build.tools(), "-B", "-m", "pytest", *workers, *arguments], cwd=CHECKOUT).returncode
        finally:
            for lab in on_other_labs("down"):
                lab.wait()


def _dispatch():
    parser = _parser()
    options, rest = parser.parse_known_args()
    if options.command == "test":
        return _test(rest)
    if options.command == "vm":
        return vm.run(rest)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if options.command == "exec":
        argv = options.argv[1:] if options.argv[:1] == ["--"] else options.argv
        if not argv:
            parser.error("exec needs a command, as in: exec -- sinfo")
        command = nodes.command(argv, options.node, options.user)
        os.execv(command[0], command)
    elif options.command == "demo":
        with _running(build.SMALL_IMAGES):
            demo.show()
    elif options.command == "bench":
        with _running():
            bench.run(options.only, options.rounds, options.chart)
    elif options.command == "soak":
        with _running():
            soak.run(options.jobs)
    elif options.command == "up":
        cluster.up(build.SMALL_IMAGES if options.small else build.IMAGES)
        say("up; try: scripts/lab exec -- srun --gres=gpu:1 sdocker run lab/debian nvidia-smi -L")
    else:
        cluster.down()
    return 0


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(_dispatch())
    except LabError as error:
        say(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
