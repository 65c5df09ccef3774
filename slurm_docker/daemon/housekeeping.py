"""sdockerd's two background threads."""

import itertools
import logging
import time

from ..containers import extern
from ..containers.reaper import Reaper, impatient
from ..slurm.jobs import JobWatch
from .context import Node
from .policy import Policy

REAP_SECONDS = 2
EVICT_SECONDS = 60
log = logging.getLogger(__name__)


def _reap(policy: Policy, node: Node, reaper: Reaper, thorough: bool) -> None:
    node.helpers.keep_one_ready()
    if thorough:
        node.state.tidy()
        reaper.reap_prolog_records()
    extern.reap(reaper.jobs)
    config = impatient(policy.for_reaping())
    reaper.reap_records(config)
    if thorough:
        node.engine(config).refresh_facts()
        reaper.reap_strays(config, spared=node.images.readers)


def reap_forever(policy: Policy, node: Node) -> None:
    reaper, last_trouble = Reaper(node.lifecycle, JobWatch()), None
    for turn in itertools.count():
        try:
            # After trouble with Docker, look for strays as soon as it is back.
            _reap(policy, node, reaper, thorough=last_trouble is not None or turn % 30 == 0)
            last_trouble = None
        except Exception as error:
            if str(error) != last_trouble:
                log.warning("can't reap yet: %s", error)
            last_trouble = str(error)
        time.sleep(REAP_SECONDS)


def evict_forever(policy: Policy, node: Node) -> None:
    """Apart from the reaping, so that a stuck container doesn't let the disk fill."""
    last_trouble = ""
    while True:
        pause = REAP_SECONDS
        try:
            if config := policy.for_evicting():
                node.images.make_room(node.engine(config), config)
                last_trouble, pause = "", EVICT_SECONDS
        except Exception as error:
            if str(error) != last_trouble:
                log.warning("can't evict yet: %s", error)
            last_trouble = str(error)
        time.sleep(pause)
