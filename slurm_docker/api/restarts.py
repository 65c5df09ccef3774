"""Restart policies. A container that ends without having been told to is started again, after Docker's pauses."""

import contextlib
import json
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from ..common.errors import AlreadyRunning, NotFound, SdockerError
from ..common.frozen import replace
from ..wire import operations as op
from ..wire import schema
from ..wire.run import Settings
from . import node, views
from .body import Fields
from .http import BadRequest

FIRST_PAUSE = 0.1
LONGEST_PAUSE = 60.0
# After a run of this many seconds the pauses begin anew.
GOOD_RUN = 10
Start = Callable[[op.ContainerInfo, Settings], None]


@dataclass
class Policy:
    name: str
    # For on-failure, with 0 for no limit.
    most: int
    count: int = 0
    pause: float = 0


policies: dict[str, Policy] = {}
_following = threading.Lock()


def asked(host: Fields) -> Policy | None:
    given = host.part("RestartPolicy")
    name = given.text("Name")
    most = given.number("MaximumRetryCount")
    given.finish()
    if name in ("", "no"):
        return None
    if name not in ("always", "unless-stopped", "on-failure"):
        raise BadRequest(f"invalid restart policy {name[:40]}", "use no, always, unless-stopped or on-failure")
    if most < 0 or (most and name != "on-failure"):
        raise BadRequest(f"invalid restart policy: {name} with a MaximumRetryCount of {most}", "leave the count out")
    if host.flag("AutoRemove"):
        raise BadRequest("AutoRemove can't go with a restart policy", "leave one out")
    return Policy(name, most)


def is_due(container: op.ContainerInfo) -> bool:
    policy = policies.get(container.id)
    if policy is None or container.state != "exited" or container.signalled > container.started:
        return False
    return policy.name != "on-failure" or (container.status != 0 and not 0 < policy.most <= policy.count)


def shown(container: op.ContainerInfo) -> op.ContainerInfo:
    """To the keeper, one that waits for its restart has just ended."""
    return replace(container, state="restarting") if is_due(container) else container


def _restart(name: str, policy: Policy, start: Start) -> None:
    ended, _ = node.find(name)
    if not is_due(ended):
        return
    if views.seconds(ended.ended) - views.seconds(ended.started) >= GOOD_RUN:
        policy.pause = 0
    policy.pause = min(policy.pause * 2, LONGEST_PAUSE) or FIRST_PAUSE
    time.sleep(policy.pause)
    container, settings = node.find(name)
    if container.started != ended.started or not is_due(container):
        return
    policy.count += 1
    start(container, settings)
    # A stop that came during the start has found nothing to stop.
    if node.find(name)[0].signalled != container.signalled:
        node.ask(op.StopContainer(name, None, None))


def _after_end(name: str, policy: Policy, start: Start) -> None:
    try:
        with contextlib.suppress(NotFound, AlreadyRunning):
            _restart(name, policy, start)
    except SdockerError:
        # As in Docker, one that can't start stays ended.
        traceback.print_exc()
        with contextlib.suppress(NotFound):
            node.ask(op.StopContainer(name, None, None))


def _follow(since: int, start: Start) -> None:
    try:
        for data in node.download(op.ReadEvents(since, 0)):
            event = schema.load(op.Event, json.loads(data))
            if event.action == "destroy":
                policies.pop(event.id, None)
            elif event.action == "die" and (policy := policies.get(event.id)):
                threading.Thread(target=_after_end, args=(event.id, policy, start), daemon=True).start()
    finally:
        _following.release()


def watch(container: str, policy: Policy, start: Start) -> None:
    policies[container] = policy
    if _following.acquire(blocking=False):
        threading.Thread(target=_follow, args=(time.time_ns(), start), daemon=True).start()
