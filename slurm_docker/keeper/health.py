"""Runs a container's health check again and again, by Docker's rules."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

from .. import launcher
from ..common.errors import SdockerError
from ..plan import command, settings
from ..wire import shim_protocol as shim
from ..wire.operations import Health, Probe
from ..wire.run import RunRequest
from ..wire.values import HealthCheck
from .container import Container, Task, now
from .job import Job

MAX_OUTPUT = 4096
KEPT_PROBES = 5
# Docker's status for a check that could not be run to its end.
UNFINISHED = -1


def after(health: Health, probe: Probe, retries: int, is_starting_up: bool) -> Health:
    """Returns the health after one more probe. Failures don't count until the start period is over, or one passes."""
    probes = (*health.probes, probe)[-KEPT_PROBES:]
    if probe.status == 0:
        return Health("healthy", 0, probes)
    if is_starting_up and health.status == "starting":
        return Health("starting", health.failures, probes)
    failures = health.failures + 1
    return Health("unhealthy" if failures >= retries else health.status, failures, probes)


@contextlib.contextmanager
def _collecting(output: bytearray) -> Iterator[int]:
    """Gives a descriptor to write to. What comes first goes into `output`, and the rest is dropped."""
    reader, writer = os.pipe()
    # A command that has become another of the image's users may open it again, as /dev/stdout.
    os.fchmod(writer, 0o666)

    def drain() -> None:
        with open(reader, "rb", buffering=0) as pipe:
            while data := pipe.read(65536):
                output.extend(data[: MAX_OUTPUT - len(output)])

    thread = threading.Thread(target=drain, daemon=True)
    thread.start()
    try:
        yield writer
    finally:
        os.close(writer)
        # What the command has left in the background may hold the pipe open.
        thread.join(1)


def _start(job: Job, container: Container, task: Task, argv: list[str], output: int) -> int:
    """Starts a command as `exec` does, with the keeper in the task's place. Returns the pid of the shim's client."""
    seen_as = container.plan.describe()
    wanted = command.Command(env=container.variables)
    argv, env = command.with_scripts(wanted, seen_as, argv, command.environment(wanted, seen_as, {}))
    with container.lock:
        monitor, line = container.admit(job.storage, task, seen_as)
    spec = shim.as_file(shim.spec(argv, env, seen_as.workdir))
    with monitor, line, open(spec, "rb"), open(os.devnull, "rb") as null:
        return launcher.spawn_client(monitor.fileno(), line.fileno(), spec, "", (null.fileno(), output, output))


def _probe(job: Job, container: Container, check: HealthCheck) -> Probe:
    kind, *words = check.test
    argv = ["/bin/sh", "-c", *words] if kind == "CMD-SHELL" else words
    seconds = check.timeout / settings.SECOND
    started = now()
    task = Task(RunRequest(""), container.first.place, "guest")
    timer = threading.Timer(seconds, task.signal, [signal.SIGKILL])
    output = bytearray()
    job.join(container, task)
    try:
        with _collecting(output) as writer:
            client = _start(job, container, task, argv, writer)
            timer.start()
            task.listen(lambda: None)
            assert task.line
            shim.say(task.line, shim.RELEASED)
            task.line.close()
            os.waitpid(client, 0)
            is_late = timer.finished.is_set()
        text = output.decode(errors="replace").replace("\0", "")
        if is_late:
            return Probe(started, now(), UNFINISHED, f"Health check exceeded timeout ({seconds:g}s): {text}")
        return Probe(started, now(), UNFINISHED if task.status is None else task.status, text)
    finally:
        timer.cancel()
        job.leave(container, task)


def _repeat(job: Job, container: Container, check: HealthCheck) -> None:
    period_ends = time.monotonic() + check.start_period / settings.SECOND
    while container.health:
        is_starting_up = time.monotonic() < period_ends and container.health.status == "starting"
        pause = min(check.start_interval, check.interval) if is_starting_up else check.interval
        if container.has_ended.wait(pause / settings.SECOND):
            return
        if container.stopped is not None:
            continue
        try:
            probe = _probe(job, container, check)
        except (SdockerError, OSError) as error:
            probe = Probe(now(), now(), UNFINISHED, str(error))
        if container.state == "running":
            before = container.health
            container.health = after(before, probe, check.retries, time.monotonic() < period_ends)
            if container.health.status != before.status:
                job.events.add(container, f"health_status: {container.health.status}")


def watch(job: Job, container: Container) -> None:
    """A task in the foreground is Slurm's to watch, so it has its image's check only under the name docker."""
    request = container.first.request
    own = request.metadata.health_check
    if own == HealthCheck() and not request.detach and request.front_end != "docker":
        return
    check = settings.merged_check(settings.merged_check(own, container.plan.image.health_check), settings.DEFAULT_CHECK)
    if check.test[:1] in (("CMD",), ("CMD-SHELL",)) and check.test[1:]:
        container.health = Health()
        threading.Thread(target=_repeat, args=(job, container, check), daemon=True).start()
