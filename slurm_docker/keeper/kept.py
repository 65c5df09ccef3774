"""A kept container while this job runs it: no other job may, and its changes go into the store as it runs.

Each save writes only what has changed since the one before, so the last fits into the time that Slurm leaves.
files/kept_changes.py does the writing, in a process of its own.
"""

import contextlib
import os
import signal
import subprocess
import threading
import time
from typing import IO

from ..common import forks
from ..common.errors import SdockerError, last_reported
from ..common.frozen import replace
from ..common.itself import SELF
from ..images import kept, lasting
from ..rootfs import unsaved
from ..wire import protocol, schema, shim_protocol
from ..wire.lasting import SAVED
from ..wire.operations import ContainerInfo
from ..wire.run import RunRequest
from . import processes, signals, sole_use
from .container import Container, now
from .context import Context

LOOK_SECONDS = 2
# Fewer bytes than this are quick to save at the end, so they wait for their time.
URGENT_BYTES = 16 * 2**20
SAVE_SECONDS = 60


def _pin_alone(directory: str, run: int) -> str:
    try:
        return sole_use.pin(directory, os.urandom(8).hex(), run, is_shared_in_keeper=False)
    except sole_use.Taken as taken:
        name = os.path.basename(directory)
        raise lasting.InUse(
            f"the kept container {name} is in use by {taken.by}",
            f"end that job, or enter it there: srun --jobid={taken.by.job} --overlap sdocker exec {name} COMMAND",
        ) from None


class Keeping:
    def __init__(self, context: Context, request: RunRequest) -> None:
        self._context = context
        self._directory = request.kept
        self._pin = _pin_alone(request.kept, context.connection.caller().allocation.run)
        self._has_begun = False
        context.cleanup.callback(self._give_up_unless_begun)
        self.record = kept.read(request.kept)
        if (self.record.image, self.record.id) != (request.image, request.kept_id):
            raise SdockerError(f"{self.record.name} has been saved again while this task started", "try again")
        # Held during a save. The process of the last one may then still be merging layers.
        self._lock = threading.Lock()
        self._saver: subprocess.Popen[bytes] | None = None
        self._is_urgent = False
        self._due = 0.0
        # The paths that the last save could not read, as they had just gone.
        self._missed: list[bytes] = []

    def _give_up_unless_begun(self) -> None:
        if not self._has_begun:
            lasting.unpin(self._pin)

    def _note(self, **changes: object) -> None:
        record = replace(kept.read(self._directory), **changes)  # type: ignore[arg-type]
        kept.update(self._directory, self._pin, record)

    def _shown(self, container: Container) -> ContainerInfo:
        created = schema.dump(self.record.shown).get("created") or container.record.created
        return replace(container.info(), created=created, settings=container.record.settings)

    def _warn(self, text: str) -> None:
        self._context.connection.send(protocol.Progress(f"warning: {text}", is_warning=True))

    def begin(self, container: Container) -> None:
        """For a container that has been built. From now on the pin goes when the container does."""
        job = self._context.job
        container.plan = replace(
            container.plan, image=replace(container.plan.image, name=self.record.line.arguments[0])
        )
        if self.record.job:
            moment = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(self.record.saved))
            cause = f"job {self.record.job} ended before it could save {self.record.name} once more"
            self._warn(f"{cause}, so that is at its last save, of {moment}")
        self._note(job=job.number, shown=self._shown(container))
        container.record.pins.add(self._pin)
        container.last_save = lambda: self._save_last(container)
        self._has_begun = True
        threading.Thread(target=self._follow, args=(container,), daemon=True).start()

        def stop(seconds: float) -> None:
            self._stop(container, seconds)

        self._context.cleanup.callback(job.services.discard, stop)
        if warning := job.services.add(stop):
            self._warn(warning)

    def _stop(self, container: Container, seconds: float) -> None:
        """For the job's end. The command gets half of the time, and the last save the rest."""
        job = self._context.job
        task = container.first
        self._is_urgent = True
        # A task has had Slurm's own SIGTERM.
        if task.request.detach or task.place.step == "batch":
            signals.stop_within(job, container, seconds / 2)
        elif not job.ends_within(container, seconds / 2, lambda: None):
            signals.send(job, container, signal.SIGKILL, lambda: None)

    def _unsaved(self, container: Container) -> tuple[int, IO[bytes]]:
        """Returns the bytes that it has gained, or -1 if nothing has changed, and the list of the changes."""
        assert container.files
        directory = container.files.directory
        spaces = self._context.job.storage.namespaces
        monitors = container.monitors()

        def compare() -> forks.Answer:
            spaces.enter_stage()
            with forks.doing("list the container's changes", "is the node's disk full?"):
                before = unsaved.doubting(unsaved.read(f"{directory}/saved"), self._missed)
                present = unsaved.listing(f"{directory}/upper")
                if found := unsaved.difference(before, present):
                    names = unsaved.mapped_for_writing(processes.descendants(monitors))
                    mapped = (path for path in present if os.path.basename(path) in names)
                    unsaved.write(f"{directory}/saving", unsaved.doubting(present, mapped))
            size = unsaved.growth(before, present) if found else -1
            return forks.Answer(size, [shim_protocol.as_file(b"".join(found[path] + path + b"\0" for path in found))])

        answer = forks.call(compare, spaces.users, spaces.stage, seconds=None)
        os.lseek(answer.fds[0], 0, os.SEEK_SET)
        return answer.result, open(answer.fds[0], "rb")

    def _write(self, container: Container, changes: IO[bytes], is_last: bool) -> None:
        """Returns as soon as the changes are safe in the store."""
        assert container.files
        argv = [*SELF, "save-kept", f"--last={is_last}", "--", self._directory, self._pin]
        env = {name: value for name, value in os.environ.items() if name != "SDOCKER_MODE"}
        env["SDOCKER_CONFIG"] = os.devnull
        with open(os.memfd_create("errors"), "w+b") as errors:
            self._saver = subprocess.Popen(
                argv, stdin=changes, stdout=subprocess.PIPE, stderr=errors, env=env, start_new_session=True
            )
            assert self._saver.stdout
            with self._saver.stdout as output:
                *missed, last_word = output.read().split(b"\0")
            if last_word != SAVED:
                status = self._saver.wait()
                errors.seek(0)
                text = errors.read().decode(errors="replace").strip()
                raise last_reported(text) or SdockerError(text or f"its process ended with status {status}")
        os.rename(f"{container.files.directory}/saving", f"{container.files.directory}/saved")
        self._missed = missed

    def _is_merging(self) -> bool:
        return self._saver is not None and self._saver.poll() is None

    def _save_meanwhile(self, container: Container) -> None:
        size, changes = self._unsaved(container)
        with changes:
            if size >= URGENT_BYTES or (size >= 0 and (self._is_urgent or time.monotonic() > self._due)):
                self._write(container, changes, is_last=False)
                self._due = time.monotonic() + SAVE_SECONDS

    def _follow(self, container: Container) -> None:
        pause: float = LOOK_SECONDS
        told = ""
        while not container.has_ended.wait(pause):
            began = time.monotonic()
            worked = self._due
            try:
                with self._lock:
                    if not container.has_ended.is_set() and not self._is_merging():
                        self._save_meanwhile(container)
            except (SdockerError, OSError) as error:
                line = f"warning: can't save {self.record.name}, and will try again: {error}"
                if line != told and container.tell(line):
                    told = line
            # Looking takes at most a twentieth of the time, and saving half of it.
            pause = max(LOOK_SECONDS, (time.monotonic() - began) * (20 if worked == self._due else 1))

    def _save_all(self, container: Container) -> None:
        with self._lock:
            if self._saver and self._is_merging():
                os.killpg(self._saver.pid, signal.SIGKILL)
                self._saver.wait()
            self._note(shown=replace(self._shown(container), state="exited", ended=now()))
            size, changes = self._unsaved(container)
            with changes:
                if size < 0:
                    self._note(job=0, saved=int(time.time()))
                    return
                self._write(container, changes, is_last=True)
            assert self._saver
            self._saver.wait()

    def _try_until_saved(self, container: Container) -> None:
        pause: float = LOOK_SECONDS
        while not self._context.job.wait_until(lambda: container.record.is_removed, lambda: None, pause):
            began = time.monotonic()
            with contextlib.suppress(SdockerError, OSError):
                self._save_all(container)
                self._context.job.forget([container])
            pause = max(LOOK_SECONDS, 5 * (time.monotonic() - began))

    def _save_last(self, container: Container) -> str:
        """For its end. Returns what the user has to be told."""
        # Slurm's SIGTERM may end a process of the first attempt, and the keeper would not stay for a later one.
        with contextlib.suppress(SdockerError, OSError):
            self._save_all(container)
            return ""
        try:
            self._save_all(container)
        except (SdockerError, OSError) as error:
            container.has_unsaved_output = True
            threading.Thread(target=self._try_until_saved, args=(container,), daemon=True).start()
            name = self.record.name
            hint = getattr(error, "hint", "") or "check the store's file system"
            rescue = f"until this job ends, sdocker keeps trying, and `sdocker cp {name}:PATH .` gets its files"
            return f"error: can't save {name}: {error}\nhint: {hint}\nhint: {rescue}"
        return ""
