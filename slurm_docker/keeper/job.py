"""A job's containers on this node. Only this module changes a container's state.

created    It has a plan and files, and has never run.
starting   A task is building it.
running    It takes tasks.
ending     Its last task has ended, and what is left of it is being put away.
exited     It has a status. It is known until `rm`, unless it was started with --rm.

When one that is created or has exited starts, a new Container takes its place as soon as that has been built.
"""

import collections
import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ..common.errors import EXIT_FAILED, AlreadyRunning, Conflict, NotFound, NotRunning, SdockerError
from ..common.frozen import replace
from ..common.units import parse_size
from ..plan.container import check_name
from ..plan.model import Plan
from ..rootfs.lower import Lower
from ..rootfs.namespaces import Namespaces
from ..wire.config import Config
from ..wire.run import Sources
from . import output, volumes
from .audit import Audit
from .container import KILLED, Container, Task, now
from .events import Events
from .limits import DiskWatch, MemoryWatch
from .services import Services
from .storage import Files, Storage

if TYPE_CHECKING:
    from .networks import Networks

MAX_ENDED = 1000
# Scripts leave out --rm for thousands of containers, whose files would fill the disk.
UNNAMED_WITH_FILES = 4
FILES_LOST = (
    "error: the command was ended, as the squashfuse_ll that serves its image has died\n"
    "hint: it counts against the job's memory; ask for more with --mem, or check the image's file"
)
Waiting = Callable[[], None]


def name_taken(container: Container) -> SdockerError:
    return Conflict(
        f'the name "{container.name}" is already in use by container {container.id[:12]} of this job',
        f"choose another, or remove that one: sdocker rm -f {container.name}",
    )


def _shares_files(plan: Plan, task: Task, other: Container) -> bool:
    """As in pyxis, a node's containers of one name have the same files, and so do those of a step that is saved."""
    if not other.is_kept or other.files is None:
        return False
    if task.request.reuse != "never":
        return other.name == plan.name
    return task.request.saves and (other.first.place, other.files.image.files) == (task.place, plan.image.files)


def _is_passing(container: Container) -> bool:
    """Whether it is a nameless `run` in the foreground, which hardly anyone starts again."""
    request = container.record.settings.request
    return not (request.name or request.detach or request.only_creates)


def _has_lost_image(container: Container) -> bool:
    files = container.files
    return files is not None and any(each.has_lost_server() for each in (files.lower, *files.data))


class Job:
    def __init__(self, number: int, directory: str, namespaces: Namespaces, services: Services) -> None:
        self.number = number
        self.services = services
        self.storage = Storage(directory, namespaces, self._lose_image)
        self.audit = Audit()
        self.events = Events()
        self._memory_watch = MemoryWatch()
        self._disk_watch = DiskWatch(self.storage)
        # Guards the list, and each container's state and tasks. It is notified when one of those changes.
        self._changed = threading.Condition()
        # The oldest first.
        self._containers: list[Container] = []
        # None until they are first asked for, as most jobs use only the node's network.
        self.made_networks: Networks | None = None
        # Whether this keeper has found the files of one of this job's that has died.
        self.has_lost_keeper = False

    def networks(self, config: Config) -> "Networks":
        from .networks import Networks

        with self._changed:
            self.made_networks = self.made_networks or Networks(self.storage.namespaces.users, config.engine.subnet)
        return self.made_networks

    def _lose_image(self, lower: Lower) -> None:
        for container in self._containers.copy():
            if container.files and lower in (container.files.lower, *container.files.data):
                container.kill(FILES_LOST)

    def wait_until(self, holds: Callable[[], object], waiting: Waiting, seconds: float = math.inf) -> bool:
        """`waiting` is called now and then, and raises if the user has gone."""
        deadline = time.monotonic() + seconds
        with self._changed:
            while not self._changed.wait_for(holds, max(0, min(0.1, deadline - time.monotonic()))):
                waiting()
                if time.monotonic() >= deadline:
                    return False
        return True

    def containers(self) -> list[Container]:
        """Returns those that a user may see, the newest first."""
        return [each for each in self._containers[::-1] if each.state != "starting" and not each.failure]

    def find(self, text: str) -> Container:
        known = self.containers()
        if named := [each for each in known if each.name == text.removeprefix("/")]:
            return min(named, key=lambda each: each.state == "exited")
        by_id = [each for each in known if text and each.id.startswith(text)]
        if len(by_id) > 1:
            raise SdockerError(f"several containers' IDs start with {text}", "give more of the ID")
        if not by_id:
            where = f"job {self.number}'s on {os.uname().nodename}"
            hint = f"containers belong to their job and node; `sdocker ps -a` lists {where}"
            if self.has_lost_keeper:
                hint = "an earlier keeper of this job on the node has died, and its containers have ended with it"
            raise NotFound(f"No such container: {text[:200]}", hint)
        return by_id[0]

    def running(self, text: str) -> Container:
        container = self.find(text)
        if container.state != "running":
            raise NotRunning(f"container {text} is not running", f"`sdocker start {text}` starts it")
        return container

    def free_cpus(self, allowed: set[int], count: int) -> tuple[int, ...]:
        """Chooses those that the fewest containers have, so that parallel ones with --cpus spread out."""
        with self._changed:
            taken = collections.Counter(cpu for each in self._containers for task in each.tasks for cpu in task.cpus)
        return tuple(sorted(sorted(allowed), key=taken.__getitem__)[:count])

    def _check_new(self, config: Config, plan: Plan, task: Task) -> None:
        if plan.name and task.request.reuse in ("never", "create"):
            for other in self._containers:
                is_own_launch = task.launch and other.first.launch == task.launch
                if other.name == plan.name and not is_own_launch and not other.failure:
                    raise name_taken(other)
        count = sum(not each.is_idle or each.log is not None for each in self._containers)
        if count >= config.limits.containers_per_user:
            raise SdockerError(
                f"you have {count} containers on this node, the site's limit",
                "wait for some to end, or remove ended ones: sdocker container prune",
            )

    def _successor(self, earlier: Container, plan: Plan, task: Task, sources: Sources) -> Container:
        if any(each.record is earlier.record and not each.is_idle for each in self._containers):
            raise AlreadyRunning(f"container {earlier.name} is running", f"see `sdocker attach {earlier.name}`")
        files = self.files_of(earlier.record.latest)
        return Container(plan, task, files, sources, earlier.record)

    def _new(self, config: Config, plan: Plan, task: Task, lower: Lower, sources: Sources) -> Container:
        self._check_new(config, plan, task)
        shared = (each.files for each in self._containers if each.files and _shares_files(plan, task, each))
        return Container(plan, task, next(shared, None) or self.storage.new_files(plan.image, lower), sources)

    def place(
        self, config: Config, plan: Plan, task: Task, lower: Lower, sources: Sources, earlier: Container | None = None
    ) -> Container:
        """Puts a task into another rank's container or a new one, which may be the next start of an `earlier` one."""
        key = (task.launch, task.request.metadata, replace(plan, warnings=()), sources.binds, sources.ports)
        rank = task.request.task.rank
        with self._changed:
            living = (each for each in self._containers if each.state in ("starting", "running") and not each.failure)
            # A rank that comes twice is running a second `sdocker run` line.
            container = next(
                (each for each in living if task.launch and each.key == key and rank not in each.ranks), None
            )
            if container is None:
                if earlier:
                    container = self._successor(earlier, plan, task, sources)
                else:
                    container = self._new(config, plan, task, lower, sources)
                assert container.files
                container.key = key
                container.files.owners.add(container)
                self._containers.append(container)
            container.tasks = [*container.tasks, task]
            container.ranks.add(rank)
        return container

    def join(self, container: Container, task: Task) -> None:
        with self._changed:
            if container.state != "running":
                raise NotRunning(f"container {container.name} is not running", "it has just ended")
            if container.stopped is not None:
                raise NotRunning(f"container {container.name} is paused", f"`sdocker unpause {container.name}` first")
            container.tasks = [*container.tasks, task]
            container.may_have_strays |= task.role == "guest"

    def open(self, container: Container) -> None:
        """Notes that it has been built."""
        container.make_log(self.storage)
        if container.log:
            container.log.begin(has_stdin=container.first.request.detach and container.process.open_stdin)
        with self._changed:
            earlier, container.record.latest = container.record.latest, container
            if earlier is not container and earlier in self._containers:
                self._containers.remove(container)
                self._containers[self._containers.index(earlier)] = container
            if earlier is container:
                self.events.add(container, "create")
            self.events.add(container, "start")
            if container.record.is_restarting:
                self.events.add(container, "restart")
            container.record.is_restarting = False
            container.state = "running"
            self._changed.notify_all()
        if earlier is not container:
            self._free(earlier, log_too=False)

    def _disk_floor(self, config: Config) -> int:
        """Returns the bytes that are to stay free. A disk may be smaller than the site's figure."""
        return min(parse_size(config.images.min_free_space, "images.min_free_space"), self.storage.size() // 4)

    def hold_to_limits(self, container: Container, config: Config) -> None:
        if container.plan.memory_limit:
            self._memory_watch.add(container)
        if container.plan.is_sandbox:
            # Above the level at which a site's keeper refuses new containers.
            self._disk_watch.add(container, self._disk_floor(config) * 3 // 4)

    def hold(self, container: Container) -> None:
        """Notes that it has been created, and waits for its start."""
        container.make_log(self.storage)
        with self._changed:
            container.tasks = []
            container.state = "created"
            self.events.add(container, "create")
            self._changed.notify_all()

    def leave(self, container: Container, task: Task) -> bool:
        """Takes out a task that has ended. Returns whether the container has ended with it, and is to be `tidy`-ed."""
        # A command may fail for want of its files before we have heard of their server's death.
        if task.status and FILES_LOST not in task.notices and _has_lost_image(container):
            task.notices.append(FILES_LOST)
        with self._changed:
            container.tasks = [each for each in container.tasks if each is not task]
            container.may_have_strays |= task.status is None
            if task.role == "main" and not container.status:
                container.status = KILLED if task.status is None else task.status
            is_last = container.state in ("starting", "running") and all(t.role == "guest" for t in container.tasks)
            if is_last:
                container.state = "ending"
            self._changed.notify_all()
        if is_last:
            self._end(container, task)
        return is_last

    def _end(self, container: Container, last: Task) -> None:
        files = container.files
        assert files
        try:
            container.close(shares_files=len(files.users) > 1)
            if self.made_networks:
                self.made_networks.leave(container)
            # An unmount takes milliseconds. The task need not wait for it if nothing will use the files again.
            if container.is_kept or not container.first.request.metadata.remove or container.last_save:
                self.storage.stop_using(files, container)
            save = container.last_save or functools.partial(output.save, container, files, self.storage.namespaces)
            if not container.failure and (notice := save()):
                last.notices.append(notice)
        finally:
            self.audit.note(container)
            request = container.first.request
            record = container.record
            is_removed = request.kept or (request.metadata.remove and not (container.is_kept or record.is_restarting))
            if (is_removed or container.failure) and record.latest is container and not container.has_unsaved_output:
                volumes.release(container)
            with self._changed:
                container.ended = now()
                container.state = "exited"
                if record.latest is container:
                    record.exits += 1
                    record.status = container.status
                    self._note_end(container)
                if container.has_unsaved_output:
                    container.status = container.status or EXIT_FAILED
                elif is_removed or container.failure or not container.built.kinds:
                    self._containers.remove(container)
                    self._note_removal(container)
                self._changed.notify_all()
            # As in Docker, --rm holds also for a container that can't start.
            if is_removed and record.latest is not container and record.latest.is_idle:
                self.forget([record.latest])

    def _note_end(self, container: Container) -> None:
        if container.failure:
            return
        if container.is_oom_killed:
            self.events.add(container, "oom")
        self.events.add(container, "die", exitCode=str(container.status))

    def _note_removal(self, container: Container) -> None:
        record = container.record
        if record.latest is container and not record.is_removed:
            record.is_removed = True
            if not container.failure:
                self.events.add(container, "destroy")

    def _free(self, container: Container, log_too: bool) -> None:
        with self._changed:
            files, container.files = container.files, None
        if files:
            self.storage.stop_using(files, container)
            self.storage.disown(files, container)
        if log_too and container.record.latest is container:
            if container.log:
                container.log.remove()
            volumes.release(container)
            volumes.remove_anonymous(self.storage, container)

    def forget(self, containers: Sequence[Container]) -> None:
        """Removes ended ones."""
        with self._changed:
            self._containers = [each for each in self._containers if each not in containers]
            for container in containers:
                self._note_removal(container)
            self._changed.notify_all()
        for container in containers:
            self._free(container, log_too=True)

    def tidy(self, config: Config, just_ended: Container | None = None) -> None:
        """Frees what nobody can ask for any more. Ended containers' files also go when the disk is nearly full."""
        if just_ended and just_ended not in self._containers:
            self._free(just_ended, log_too=True)
        ended = [
            each
            for each in self.containers()
            if each.state == "exited" and not (each.is_kept or each.has_unsaved_output)
        ]
        self.forget(ended[MAX_ENDED:])
        unnamed = [each for each in ended if each.files and _is_passing(each)]
        for container in unnamed[UNNAMED_WITH_FILES:]:
            self._free(container, log_too=False)
        floor = self._disk_floor(config)
        # The others may lose nothing, once the cause has gone.
        for container in sorted(ended, key=lambda each: (not each.has_filled_disk, each.ended)):
            if container.files and self.storage.free_space() >= floor:
                break
            self._free(container, log_too=False)
        self.storage.unmount_idle_images()

    def files_of(self, container: Container) -> Files:
        if container.files is None:
            rule = f"of a job's unnamed containers in the foreground only the last {UNNAMED_WITH_FILES} keep theirs"
            hint = f"give it a --name: {rule}, and none does on a full disk"
            raise SdockerError(f"the files of {container.name} have been removed", hint)
        return container.files

    @contextlib.contextmanager
    def holding(self, container: Container, progress: Callable[[str], None]) -> Iterator[Files]:
        """Keeps its files, and their image mounted, whatever becomes of the container meanwhile."""
        holder = object()
        with self._changed:
            files = self.files_of(container)
            files.owners.add(holder)
        try:
            with files.lock:
                self.storage.use(files, holder, files.lower, progress)
            yield files
        finally:
            self.storage.stop_using(files, holder)
            self.storage.disown(files, holder)

    def ends_within(self, container: Container, seconds: float, waiting: Waiting) -> bool:
        return self.wait_until(lambda: container.is_idle, waiting, seconds)

    def rename(self, container: Container, name: str) -> None:
        check_name(name)
        if container.first.request.kept:
            raise SdockerError(f"{container.name} is kept, and can't be renamed", "commit it, and keep that image")
        with self._changed:
            for other in self._containers:
                if other.name == name:
                    raise name_taken(other)
            old_name = container.name
            for record in [each.record for each in self._containers if each.name == old_name]:
                record.name = name
                record.settings = replace(record.settings, request=replace(record.settings.request, name=name))
            self.events.add(container, "rename", oldName=f"/{old_name}")

    def mark_paused(self, container: Container) -> list[int]:
        """Returns the list for the processes that are stopped for it."""
        with self._changed:
            if container.stopped is not None:
                raise Conflict(f"container {container.name} is already paused", "`sdocker unpause` lets it go on")
            container.stopped = []
            return container.stopped

    def mark_resumed(self, container: Container) -> list[int] | None:
        """Returns the processes that were stopped, or None if it was not paused."""
        with self._changed:
            stopped = container.stopped
            container.stopped = None
        return stopped

    def stop_services(self) -> None:
        """For the job's end. One that waits for its restart is no service, and must not start again either."""
        for container in self._containers.copy():
            container.record.signalled = now()
        self.services.stop()

    def is_starting_again(self, container: Container) -> bool:
        return any(each.record is container.record and each.state == "starting" for each in self._containers)
