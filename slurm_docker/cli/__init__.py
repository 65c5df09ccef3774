"""The `sdocker` command: parsing and printing only.

May import: admin, api, engine, files, task, keeper, rootfs, images, devices, mpi, slurm, plan, launcher, wire, common.
"""

import importlib
import os
import signal
import sys
from collections.abc import Callable

from ..common import delegation
from ..common.errors import EXIT_FAILED, SdockerError, report

APPTAINERS_NAMES = ("apptainer", "singularity")
# The commands that have commands of their own.
GROUPS = ("container", "image", "volume", "network", "system", "engine", "admin")


def _called() -> str:
    task = delegation.task.get()
    return os.path.basename(task.called if task else sys.argv[0])


def is_docker() -> bool:
    """Whether we were called by that name."""
    return _called() == "docker"


def is_apptainer() -> bool:
    return _called() in APPTAINERS_NAMES


def _failure_status() -> int:
    return 255 if is_apptainer() else EXIT_FAILED


def dispatch(words: list[str]) -> None:
    if is_apptainer():
        importlib.import_module(".apptainer", __name__).main(words)
        return
    if words[:1] == ["help"]:
        # Only the command's name, as `run IMAGE --help` would start a container.
        topic = [word for word in words if word != "help"]
        length = 2 if topic and topic[0] in GROUPS else 1
        words = [*topic[:length], "--help"]
    # Every rank comes this way, and importing click would cost each of them more than the rest does.
    if words[:2] in (["container", "run"], ["container", "create"], ["container", "exec"]):
        words = words[1:]
    if words[:1] in (["run"], ["create"], ["exec"], ["launch"]):
        importlib.import_module(f".{words[0]}", __name__).main(words[1:])
    else:
        from . import commands

        commands.main(words)


def guarded(work: Callable[[], None]) -> None:
    # Until the command runs, a signal ends us as it would end the command.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.flags.ignore_environment and not sys.flags.isolated:
        # Last, so that it hides nothing of ours. pip leaves out of a venv what it finds there, as in a site's modules.
        sys.path += filter(os.path.isabs, os.environ.get("PYTHONPATH", "").split(":"))
    try:
        work()
    except SdockerError as error:
        report(error)
        sys.exit(_failure_status())
    except BrokenPipeError:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
    except OSError as error:
        report(SdockerError(str(error), "`sdocker doctor` checks this node"))
        sys.exit(_failure_status())


def main() -> None:
    guarded(lambda: dispatch(sys.argv[1:]))
