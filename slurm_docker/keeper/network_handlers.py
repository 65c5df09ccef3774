"""The handlers of wire/networks.py's requests, and the part of a container's start that is about networks."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..plan.networks import OF_CONTAINER, check_allowed, check_endpoint, endpoints, is_bridged
from ..wire import networks as op
from ..wire.config import NETWORKS
from ..wire.run import RunRequest
from .container import Container
from .context import Context


@contextlib.contextmanager
def _sharing(container: Container, other: Container) -> Iterator[None]:
    """The container is built with an empty network, and its commands enter the other's instead."""
    theirs = other.plan
    if theirs.network == "host":
        raise SdockerError(f"container {other.name} has the node's network", "use --network host")
    plan = replace(container.plan, hostname=theirs.hostname or container.plan.hostname, address=theirs.address)
    container.plan = replace(plan, extra_hosts=theirs.extra_hosts, networking=theirs.networking)
    yield
    with other.lock:
        os.dup2(other.network_namespace(), container.network_namespace(), inheritable=False)


def check(context: Context, request: RunRequest) -> None:
    """Refuses a network that does not exist, before an image is pulled for nothing."""
    for endpoint in endpoints(request):
        if endpoint.network not in NETWORKS:
            check_allowed(endpoint.network, context.config)
            context.job.networks(context.config).find(endpoint.network)


def joining(context: Context, container: Container) -> contextlib.AbstractContextManager[None]:
    """Goes around a container's build, with its lock held."""
    network = container.plan.network
    if network.startswith(OF_CONTAINER):
        return _sharing(container, context.job.running(network.removeprefix(OF_CONTAINER)))
    if is_bridged(network):
        return context.job.networks(context.config).joining(container)
    return contextlib.nullcontext()


def create_network(context: Context, request: op.CreateNetwork) -> op.NetworkInfo:
    check_allowed("bridge", context.config)
    return context.job.networks(context.config).create(request).info()


def list_networks(context: Context, _: op.ListNetworks) -> tuple[op.NetworkInfo, ...]:
    return tuple(each.info() for each in context.job.networks(context.config).all())


def inspect_network(context: Context, request: op.InspectNetwork) -> op.NetworkInfo:
    return context.job.networks(context.config).find(request.name).info()


def remove_network(context: Context, request: op.RemoveNetwork) -> None:
    context.job.networks(context.config).remove(request.name)


def connect_network(context: Context, request: op.ConnectNetwork) -> None:
    check_allowed("bridge", context.config)
    check_endpoint(request.endpoint)
    context.job.networks(context.config).connect(context.job.find(request.container), request.endpoint)


def disconnect_network(context: Context, request: op.DisconnectNetwork) -> None:
    context.job.networks(context.config).disconnect(context.job.find(request.container), request.network)


HANDLERS: dict[type, Callable[[Context, Any], object]] = {
    op.CreateNetwork: create_network,
    op.ListNetworks: list_networks,
    op.InspectNetwork: inspect_network,
    op.RemoveNetwork: remove_network,
    op.ConnectNetwork: connect_network,
    op.DisconnectNetwork: disconnect_network,
}
