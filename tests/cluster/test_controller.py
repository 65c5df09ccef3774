"""A thousand nodes may start a container at once, so an ordinary `run` asks Slurm's controller nothing."""

import contextlib

import pytest
from lab import overrides

COUNT = "sdocker run lab/debian nvidia-smi -L | wc -l"


@contextlib.contextmanager
def noting_questions(user):
    """sdocker asks through these two commands."""
    with contextlib.ExitStack() as stack:
        for name in ("scontrol", "squeue"):
            note = (
                f"[ $(id -u) = {user.uid} ] && grep -q job_ /proc/self/cgroup && echo {name} >> {user.directory}/asked"
            )
            script = f'#!/bin/sh\n{note}\nexec /usr/bin/{name} "$@"\n'
            stack.enter_context(overrides.replaced(f"/usr/local/bin/{name}", script, mode=0o755))
        yield


@pytest.mark.parametrize("count", [1, 4])
def test_no_run_asks_whatever_share_of_the_gpus_it_has(either, count):
    with noting_questions(either):
        assert either.job(f"{COUNT}\nsrun {COUNT}", f"--gres=gpu:{count}") == [str(count)] * 2
    assert either.read("asked") == ""


def test_a_task_that_has_lost_slurms_variables_asks_once(alone):
    """This is also the control of the test above."""
    bare = f"env -u SLURM_JOB_GPUS {COUNT}"
    with noting_questions(alone):
        assert alone.job(f"{bare}\n{bare}", "--gres=gpu:4") == ["4", "4"]
    assert alone.read("asked") == "scontrol\n"
