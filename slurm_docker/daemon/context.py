"""What a handler has at hand: the node's long-lived parts, and one verified caller's view of them."""

import contextlib
import functools
import threading

from ..common.errors import OutsideJob
from ..containers.container import Services
from ..containers.job import Job
from ..containers.lifecycle import Lifecycle
from ..containers.pool import Pool
from ..containers.records import STATE, Records
from ..containers.supervisor import Supervisor
from ..devices import inventory
from ..images.cache import ImageCache
from ..images.store import ImageStore
from ..plan.container import Caller
from ..privileged.mounts import Helpers
from ..runtime.api import Engine, EngineMemory
from ..runtime.statedir import StateDirectory
from ..slurm import cgroups
from ..wire.config import Config
from . import callers
from .connection import Connection


class Node:
    """All of sdockerd's state in memory."""

    def __init__(self) -> None:
        self.state = StateDirectory(STATE)
        self.images = ImageCache(f"{STATE}/images")
        self.inventory = inventory.Cache()
        self.docker = EngineMemory()
        self.helpers = Helpers()
        self.lifecycle = Lifecycle(Records(), self.docker, Supervisor)
        self.pool = Pool(Services(self.state, self.lifecycle, self.helpers))
        self.health_lock = threading.Lock()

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
        self.store = ImageStore(config, self.engine, node.state, node.images, peer.uid, connection)

    @functools.cached_property
    def membership(self) -> list[cgroups.Cgroup]:
        return cgroups.of_membership(self.peer.process.read("cgroup"))

    @functools.cached_property
    def place(self) -> cgroups.Place:
        if place := cgroups.locate(self.membership):
            return place
        raise OutsideJob

    def caller(self) -> Caller:
        return callers.describe(self.peer, cgroups.allocation(self.membership, self.place.job, self.place.step))

    def job(self) -> Job:
        return Job(self.config, self.node.pool, self.place.job, self.peer.uid, self.connection.progress)
