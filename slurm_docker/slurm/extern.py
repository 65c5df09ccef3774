"""What sdockerd must know and do, so that a job's extern step lasts as long as the job's tasks need their keeper."""

import contextlib
import functools
import os
import signal

from . import cgroups, conf, steps

SLEEPS_ARGUMENT = "\x00100000000\x00"


@functools.cache
def learn_release() -> str | None:
    """Returns Slurm's release. sdockerd calls this once, so that no job's start has to ask."""
    return conf.release()


def outlasts_other_steps() -> bool:
    """Before 24.05, Slurm kills the step as soon as a job gets its SIGTERM, and a task's trap would have no image."""
    return (learn_release() or conf.release() or "99") >= "24.05"


def keep_from_signals(place: cgroups.Place) -> None:
    """Stops the step's `sleep`, with which the step would end at `scancel --signal` or `sbatch --signal`.

    A stopped process gets a signal only after SIGCONT, and Slurm sends that at the job's end.
    """
    for pid in steps.tasks(f"{os.path.dirname(place.step_cgroup)}/step_extern"):
        with contextlib.suppress(OSError), open(os.pidfd_open(pid), "rb", 0) as process:
            is_roots = "\nUid:\t0\t0\t0\t0\n" in cgroups.read(f"/proc/{pid}/status")
            # Another plugin may have a process of root's there too.
            if is_roots and cgroups.read(f"/proc/{pid}/cmdline").endswith(SLEEPS_ARGUMENT):
                signal.pidfd_send_signal(process.fileno(), signal.SIGSTOP)
