"""What a handler has at hand: the node's long-lived parts, and one verified caller's view of them."""

import contextlib
import functools
import threading

from ..common.errors import OutsideJob
from ..containers import extern
from ..containers.container import Services
from ..containers.entered import EnteredCgroups
from ..containers.files import Files
from ..containers.job import Job
from ..containers.lifecycle import Lifecycle
from ..containers.pool import Pool
from ..containers.records import STATE, Records
from ..containers.sandboxes import Sandboxes
from ..containers.supervisor import Supervisor
from ..devices import inventory
from ..images import user_caches
from ..images.cache import ImageCache
from ..images.store import ImageStore
from ..plan.container import Caller, identity_for
from ..privileged.process import move_to_task
from ..rootfs.helpers import Helpers
from ..rootfs.requester import Requester
from ..rootfs.root import Root
from ..runtime.api import Engine, EngineMemory
from ..runtime.statedir import StateDirectory
from ..slurm import cgroups
from ..store import places
from ..wire import schema
from ..wire.config import Config
from ..wire.helpers import LookUp
from ..wire.store import Places
from ..wire.values import Identity
from . import callers
from .connection import Connection


class Node:
    """All of sdockerd's state in memory."""

    def __init__(self) -> None:
        self.state = StateDirectory(STATE)
        self.inventory = inventory.Cache()
        self.docker = EngineMemory()
        self.helpers = Helpers()
        self.delegates = Helpers("cli.delegated")
        self.lifecycle = Lifecycle(Records(), self.docker, Supervisor)
        self.files = Files(self.lifecycle.records)
        self.images = ImageCache(f"{STATE}/images", self.files.images_in_use)
        self.sandboxes = Sandboxes(self.state)
        self.entered = EnteredCgroups()
        self.pool = Pool(Services(self.state, self.lifecycle, self.sandboxes, self._wake))
        self.health_lock = threading.Lock()
        # One for each thread that has work when a container starts or ends.
        self.wakers: list[threading.Event] = []

    def _wake(self) -> None:
        for waker in self.wakers:
            waker.set()

    def engine(self, config: Config) -> Engine:
        return Engine(config.docker, self.docker)


class Context:
    """The members that need a job refuse a caller that is in none."""

    def __init__(
        self, node: Node, config: Config, connection: Connection, peer: callers.Peer, cleanup: contextlib.ExitStack
    ) -> None:
        """`cleanup` is closed after the client has its answer or its refusal."""
        self.node, self.config, self.connection, self.peer, self.cleanup = node, config, connection, peer, cleanup
        self.engine = node.engine(config)
        self.store = ImageStore(config, self.engine, node.state, node.images, peer.uid, connection, self.places)

    def places(self) -> Places:
        return places.of_node(self.config, self.engine.info(), user_caches.provide(self.config, self.peer.uid))

    @functools.cached_property
    def membership(self) -> list[cgroups.Cgroup]:
        return cgroups.of_membership(self.peer.process.read("cgroup"))

    @functools.cached_property
    def place(self) -> cgroups.Place:
        if place := cgroups.locate(self.membership):
            self.node.entered.note(place.job, self.membership)
            return place
        raise OutsideJob

    @functools.cached_property
    def identity(self) -> Identity:
        """With nss_slurm only a job's processes can look its user up. The caller's word won't do: ranges go by name."""
        user = callers.identity(self.peer)
        is_known = user.home and all(name != f"group{number}" for number, name in user.group_names)
        if is_known or not cgroups.locate(self.membership):
            return user
        with self.node.helpers.one() as helper:
            move_to_task(helper.process, self.peer.process, self.membership)
            helper.give(LookUp(user))
            return schema.load(Identity, helper.answer(self.connection.progress).result)

    def caller(self) -> Caller:
        allocation = cgroups.allocation(self.membership, self.place.job, self.place.step, self.place)
        return callers.describe(self.peer, allocation, self.identity)

    def lasting_cgroups(self) -> list[cgroups.Cgroup] | None:
        """Those in the job's extern step, if it has one."""
        found = cgroups.of_extern_step(self.membership, self.place)
        extern.provide(self.place.job, found or [])
        return found

    def root(self, caller: Caller, user: str = "") -> Root:
        """`user` is the request's."""
        task = Requester(
            helpers=self.node.helpers,
            store=self.store,
            process=self.peer.process,
            identity=identity_for(user, caller.identity),
            hard_limits=caller.hard_limits,
            allocation=caller.allocation,
            cgroups=self.membership,
            lasting_cgroups=functools.cache(self.lasting_cgroups),
            open_file=self.connection.image_file,
        )
        return Root(task, self.node.files.layers, self.node.files.mounts)

    def job(self) -> Job:
        return Job(self.config, self.node.pool, self.place.job, self.peer.uid, self.connection.progress)
