"""Pauses, signals and stops a job's containers, as Docker's commands of those names do."""

import math
import signal

from ..common.errors import Conflict, SdockerError
from ..common.units import parse_signal
from . import pause, processes
from .container import Container, now
from .job import Job, Waiting


def suspend(job: Job, container: Container) -> None:
    stopped = job.mark_paused(container)
    stopped += pause.stop(lambda: processes.oldest_first(container.commands_pids()))
    job.events.add(container, "pause")


def resume(job: Job, container: Container) -> bool:
    """Returns whether it was paused."""
    stopped = job.mark_resumed(container)
    if stopped is None:
        return False
    pause.resume(stopped)
    job.events.add(container, "unpause")
    return True


def send(job: Job, container: Container, number: int, waiting: Waiting) -> None:
    if number in (signal.SIGSTOP, signal.SIGCHLD) or not 0 < number < signal.NSIG:
        raise SdockerError(f"signal {number} can't be sent to a container", "to pause it, use `sdocker pause`")
    container.record.signalled = now()
    if not container.is_idle:
        job.events.add(container, "kill", signal=str(int(number)))
    if number == signal.SIGKILL:
        # A rank that is just starting has no line yet.
        container.kill()
        while not job.ends_within(container, 0.5, waiting):
            container.kill()
            # A sandbox's command can stop its monitor, which then obeys no order.
            if container.plan.is_sandbox:
                processes.send(container.monitors(), signal.SIGKILL)
    for task in container.tasks:
        if task.role == "main":
            task.signal(number)
    # As in Docker, it is to get the signal now.
    resume(job, container)


def stop(job: Job, container: Container, number: int | None, seconds: float | None, waiting: Waiting) -> None:
    """With None, what the container was started with holds."""
    metadata = container.first.request.metadata
    seconds = metadata.stop_seconds if seconds is None else seconds
    was_idle = container.is_idle
    usual = container.plan.image.stop_signal or "TERM"
    send(job, container, number or metadata.stop_signal or parse_signal(usual, "the image's STOPSIGNAL"), waiting)
    if not job.ends_within(container, seconds if seconds >= 0 else math.inf, waiting):
        send(job, container, signal.SIGKILL, waiting)
    if not was_idle:
        job.events.add(container, "stop")


def stop_within(job: Job, container: Container, seconds: float) -> None:
    """Stops it as it was started to be stopped, but in no more time than this."""
    own = container.first.request.metadata.stop_seconds
    stop(job, container, None, min(own, seconds) if own >= 0 else seconds, lambda: None)


def remove(job: Job, container: Container, force: bool, waiting: Waiting) -> None:
    """Removes it with the containers of its other ranks, which have its name too."""
    job.wait_until(lambda: not job.is_starting_again(container), waiting)
    same = [each for each in job.containers() if each.name == container.name]
    if not force and any(each.state == "running" for each in same):
        hint = "stop the container before removing it, or add --force"
        raise Conflict(f"container {container.name} is running", hint)
    for each in same:
        send(job, each, signal.SIGKILL, waiting)
    job.forget(same)
