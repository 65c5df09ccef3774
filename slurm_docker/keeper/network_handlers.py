"""One handler for each of wire/networks.py's requests."""

from collections.abc import Callable
from typing import Any

from ..plan.networks import check_allowed, check_endpoint
from ..wire import networks as op
from .context import Context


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
