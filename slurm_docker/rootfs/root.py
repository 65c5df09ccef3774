"""A container's root file system in site mode, from the image that a request names to the sandbox that has it."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..common import mountinfo
from ..common.errors import SdockerError
from ..common.frozen import replace
from ..common.units import clean_path, is_within
from ..images import sources
from ..plan import accounts, ids, references
from ..plan.model import OUTSIDE_COMMANDS, Edits, Plan
from ..plan.mounts import is_reserved
from ..wire import helpers as jobs
from ..wire import protocol, schema
from ..wire.run import RunRequest
from ..wire.values import Account, IdMaps, Image, Mount
from . import driver, files, layers, ranges
from .files import FileMounts
from .layers import DockerLayers
from .requester import Requester


def _proc_options() -> str:
    """A fresh /proc would show the processes that the host's hides."""
    options = [entry.options for entry in mountinfo.read(kind="proc") if entry.point == "/proc"][-1]
    return ",".join(option for option in options if option.startswith(("hidepid=", "gid=")))


def _driver_setup(plan: Plan, shim: str) -> jobs.DriverSetup:
    commands = (Mount("bind", f"{OUTSIDE_COMMANDS}/{name}", shim, read_only=True) for name in plan.outside_commands)
    others = [*(device.edits for device in plan.devices), Edits(mounts=tuple(commands))]
    return driver.setup(plan.driver, plan.gpus, others, {mount.target for mount in plan.mounts})


def _volumes(plan: Plan) -> list[jobs.Attachment]:
    """As in Docker, an image's volumes exist, and stay writable when the rest is not."""
    paths = {*map(clean_path, plan.image.volumes)}
    covered = [mount.target for mount in plan.mounts if mount.kind != "directory"]
    free = sorted(path for path in paths if not is_reserved(path) and not is_within(path, *covered))
    return [jobs.Attachment(Mount("scratch" if plan.read_only else "directory", path)) for path in free[:64]]


@dataclass(frozen=True)
class Parts:
    """What a container's root is put together from, apart from its plan. The numbers are descriptors."""

    lower: jobs.Lower
    attachments: Sequence[jobs.Attachment]
    user_namespace: int | None


class Root:
    """For one request. The planner asks it about the image, and the container then has it make the root."""

    def __init__(self, task: Requester, docker: DockerLayers, mounts: FileMounts) -> None:
        self.task, self.docker, self.mounts = task, docker, mounts

    def _open_parts(self, image: Image) -> list[int]:
        with contextlib.ExitStack() as on_failure:
            handles = []
            for part in image.parts:
                name, handle = self.task.open_file(part)
                on_failure.callback(os.close, handle)
                handles.append(handle)
                if name != part:
                    raise SdockerError(f"{image.name} has changed since its container was started", "start it afresh")
            on_failure.pop_all()
        return handles

    def _files(self, image: Image, maps: IdMaps | None) -> contextlib.AbstractContextManager[tuple[jobs.Lower, Image]]:
        def open_files() -> list[int]:
            return self._open_parts(image) or [os.open(layers.as_file(self.task, image), os.O_PATH)]

        return self.mounts.opened(self.task, image, maps, open_files)

    @contextlib.contextmanager
    def _lower(self, image: Image, maps: IdMaps | None) -> Iterator[jobs.Lower]:
        maps = maps if maps and maps.has_range else None
        if not image.parts and (view := self.docker.view(self.task, image, maps)):
            yield jobs.Lower(view)
        else:
            with self._files(image, maps) as (lower, _):
                yield lower

    def maps(self, account: Account, image: Image | None = None) -> IdMaps:
        # A copy that release 0.1 made has only the user's own files.
        others = None if image and image.copy else ranges.of_user(self.task.identity, self.task.store.config.ranges)
        return ids.maps(account.uid, account.gid, self.task.identity, others)

    def image(self, request: RunRequest) -> Image:
        store = self.task.store
        if not (request.is_squashfs and store.file_tag(request.image)):
            return sources.obtain_for_ranks(store, request, self.task.allocation)
        references.check_files_allowed(store.config)
        digest = hashlib.sha256(os.fsencode(request.image)).hexdigest()
        image = Image(request.image.split(":", 2)[2], f"sha256:{digest}", parts=(request.image,))
        # Through the view that the container will have, where that is known already.
        maps = self.maps(accounts.ROOT) if request.user in accounts.ROOT_NAMES else None
        with self._files(image, maps if maps and maps.has_range else None) as (_, settings):
            return replace(settings, name=image.name, id=image.id, parts=image.parts)

    def account(self, image: Image, user: str) -> Account:
        if user in accounts.ROOT_NAMES or not image.id:
            return accounts.ROOT
        return self.facts(image, user).account or accounts.ROOT

    def facts(self, image: Image, user: str = "") -> jobs.ImageFacts:
        directories = None if image.parts else self.docker.directories(self.task.store.engine, image)
        raw = contextlib.nullcontext(jobs.Lower(jobs.Layers(directories or ())))
        with self._lower(image, None) if directories is None else raw as lower:
            return files.read_image(self.task, lower, user)

    def images_user(self, image: Image) -> Account | None:
        """None if the caller has no range, or can't use it here."""
        with contextlib.suppress(SdockerError):
            account = self.account(image, image.user or "0")
            if (maps := self.maps(account, image)).has_range:
                with self.user_namespace(maps):
                    return account
        return None

    def take_over(self, directory: str) -> None:
        """Gives the caller the changes that ids of their range own."""
        with self.user_namespace(self.maps(accounts.ROOT)) as users:
            self.task.call(lambda caller: jobs.TakeOver(caller, directory, users), [users], self.task.cgroups, None)

    def account_in(self, container: int, user: str) -> Account:
        """`container` is a running one's mount namespace."""
        if user in accounts.ROOT_NAMES:
            return accounts.ROOT
        answer = self.task.call(lambda caller: jobs.ReadImage(caller, user, container=container), [container])
        return schema.load(jobs.ImageFacts, answer.result).account or accounts.ROOT

    @contextlib.contextmanager
    def user_namespace(self, maps: IdMaps | None) -> Iterator[int | None]:
        job = maps and jobs.MakeUserNamespace(self.task.identity, maps)
        fds = [*self.task.helpers.call(job, (), self.task.waiting).fds] if job else []
        try:
            yield fds[0] if fds else None
        finally:
            protocol.close_all(fds)

    @contextlib.contextmanager
    def parts(self, plan: Plan, attachments: Sequence[jobs.Attachment]) -> Iterator[Parts]:
        with self.user_namespace(plan.ids) as users, self._lower(plan.image, plan.ids) as lower:
            yield Parts(lower, [*_volumes(plan), *attachments], users)

    def assemble(self, plan: Plan, parts: Parts, sandbox: int, directory: str, sibling: int | None) -> tuple[str, ...]:
        """`sandbox` and `sibling` are mount namespaces. Returns warnings."""

        def job(caller: jobs.Caller) -> jobs.Assemble:
            return jobs.Assemble(
                caller=jobs.Caller(plan.identity, caller.mount_namespace, caller.hard_limits),
                sandbox=sandbox,
                lower=parts.lower,
                directory=directory,
                sibling=sibling,
                image=plan.image,
                user_namespace=parts.user_namespace,
                has_range=plan.has_range,
                attachments=tuple(parts.attachments),
                devices=plan.device_files,
                driver=_driver_setup(plan, self.task.store.state.shim()),
                shm_size=plan.shm_size,
                read_only=plan.read_only,
                proc_options=_proc_options() if plan.host_pid else "",
            )

        handles = [sandbox, sibling, parts.user_namespace, *parts.lower.handles]
        answer = self.task.call(job, [*handles, *(each.handle for each in parts.attachments)])
        return schema.load(tuple[str, ...], answer.result)

    @contextlib.contextmanager
    def tree(self, image: Image, account: Account | None, directory: str, sibling: int | None) -> Iterator[int]:
        """A handle on a container's own files."""
        view = self.maps(account, image) if account else None
        with self._lower(image, view) if sibling is None else contextlib.nullcontext(jobs.Lower()) as lower:
            answer = self.task.call(
                lambda caller: jobs.OpenTree(caller, lower, directory, sibling), [sibling, *lower.handles]
            )
        try:
            yield answer.fds[0]
        finally:
            os.close(answer.fds[0])
