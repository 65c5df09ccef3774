"""sdockerd's background threads. Each has one kind of work, so that none waits for another's that is stuck."""

import logging
import threading
import time
from collections.abc import Callable

from ..containers import engines, extern
from ..containers.reaper import Reaper, impatient
from ..images import holds, user_caches
from ..rootfs import workdir
from ..runtime import shapes
from ..slurm.jobs import JobWatch
from .context import Node
from .policy import Policy

SECONDS = 2
# What needs Docker's lists of containers and images is done less often.
THOROUGH_SECONDS = 60
# A command that has just been started has the CPUs to itself for this long.
COURTESY_SECONDS = 0.05
log = logging.getLogger(__name__)


def _forever(what: str, work: Callable[[bool], None], waker: threading.Event) -> None:
    """`work` is told whether to be thorough, which it also is as soon as a trouble is over."""
    last_trouble, due = "", 0.0
    while True:
        waker.clear()
        try:
            thorough = bool(last_trouble) or time.monotonic() >= due
            work(thorough)
            last_trouble, due = "", time.monotonic() + THOROUGH_SECONDS if thorough else due
        except Exception as error:
            if repr(error) != last_trouble:
                log.warning("can't %s yet: %s", what, error)
            last_trouble = repr(error)
        if waker.wait(SECONDS):
            time.sleep(COURTESY_SECONDS)


class Housekeeping:
    def __init__(self, policy: Policy, node: Node) -> None:
        self.policy, self.node = policy, node
        self.reaper, self.jobs = Reaper(node.lifecycle, JobWatch()), JobWatch()
        self.jobs_with_engines = JobWatch()
        self.is_eviction_due = False
        self.last_search: object = None

    def _reap(self, thorough: bool) -> None:
        node, reaper = self.node, self.reaper
        if thorough:
            node.state.tidy()
            reaper.reap_prolog_records()
        extern.reap(reaper.jobs)
        node.entered.reap()
        config = impatient(self.policy.for_reaping())
        reaper.reap_records(config)
        causes_of_strays = shapes.file_version(config.docker.socket), node.sandboxes.strays
        if thorough or causes_of_strays != self.last_search:
            self.last_search = causes_of_strays
            node.engine(config).refresh_facts()
            reaper.reap_strays(config, lambda name: name in node.images.readers or name in node.sandboxes.names)

    def _evict(self, thorough: bool) -> None:
        self.is_eviction_due |= thorough
        if self.is_eviction_due and (config := self.policy.for_evicting()):
            self.node.images.make_room(self.node.engine(config), config)
            user_caches.evict(config)
            self.is_eviction_due = False

    def _refill(self, _: bool) -> None:
        config = self.policy.for_reaping()
        self.node.helpers.keep_one_ready()
        if config.tasks.delegate:
            self.node.delegates.keep_one_ready()
        self.node.sandboxes.refill(config, self.node.engine(config))

    def _hold(self, thorough: bool) -> None:
        config, files = self.policy.for_reaping(), self.node.files
        try:
            files.hold_images(self.node.engine(config), self.node.state.shim)
        finally:
            if thorough or (files.layers.holds_any() and not config.docker.spare_containers):
                files.release_images(config, self.node.engine(config))
                holds.remove_unstarted(self.node.engine(config))

    def _remove_files(self, _: bool) -> None:
        config = impatient(self.policy.for_reaping())
        self.node.files.remove_unused(workdir.of(config, self.node.engine(config)), self.jobs.has_steps)

    def _remove_engines(self, _: bool) -> None:
        engines.remove_ended(self.policy.for_reaping(), self.jobs_with_engines)

    def start(self) -> None:
        timed = {"reap": self._reap, "evict": self._evict, "remove an engine's files": self._remove_engines}
        woken = {"start a sandbox": self._refill, "hold an image": self._hold, "remove files": self._remove_files}
        for what, work in (timed | woken).items():
            waker = threading.Event()
            if what in woken:
                self.node.wakers.append(waker)
            threading.Thread(target=_forever, args=(what, work, waker), daemon=True).start()
