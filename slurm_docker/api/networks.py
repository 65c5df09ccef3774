"""The job's networks on this node, as Docker's."""

import contextlib

from ..common.errors import NotFound, SdockerError
from ..wire import networks as op
from ..wire.values import Endpoint
from . import answers, network_views, node
from .body import Fields
from .http import Answer, BadRequest, Forbidden, Request, Response, Routes, Unserved

route = Routes()


def _matching(filters: dict[str, list[str]]) -> list[op.NetworkInfo]:
    listed = node.ask(op.ListNetworks())
    with answers.refusing(BadRequest):
        return [each for each in listed if network_views.matches(each, filters)]


@route("GET", "/networks/?")
def listing(request: Request) -> Answer:
    return [*map(network_views.inspection, _matching(request.filters(network_views.FILTERS)))]


def _addresses(ipam: Fields) -> tuple[str, str]:
    """Returns the subnet and the gateway."""
    pool, *further = ipam.parts("Config") or [Fields(None)]
    if ipam.text("Driver") not in ("", "default"):
        raise Unserved(f"the IPAM driver {ipam.text('Driver')[:80]}")
    if further:
        raise Unserved("a network with several subnets")
    addresses = pool.text("Subnet"), pool.text("Gateway")
    pool.finish()
    ipam.finish()
    return addresses


@route("POST", "/networks/create")
def create(request: Request) -> Answer:
    body = Fields(request.json())
    if body.text("Driver") not in ("", "bridge"):
        raise Unserved(f"the network driver {body.text('Driver')[:80]}")
    if body.text("Scope") not in ("", "local") or body.raw("EnableIPv4") is False:
        raise Unserved("a network that spans nodes, or has no IPv4")
    subnet, gateway = _addresses(body.part("IPAM"))
    wanted = op.CreateNetwork(body.text("Name"), body.flag("Internal"), body.text_table("Labels"), subnet, gateway)
    # A duplicate is always refused, and every network is attachable.
    body.finish("CheckDuplicate", "Attachable")
    with answers.refusing(BadRequest):
        made = node.ask(wanted)
    return Response(201, {"Id": made.id, "Warning": ""})


@route("POST", "/networks/prune")
def prune(request: Request) -> Answer:
    removed = []
    for network in filter(network_views.is_unused, _matching(request.filters(network_views.PRUNE_FILTERS))):
        # Another client may have removed it meanwhile, or started a container on it.
        with contextlib.suppress(SdockerError):
            node.ask(op.RemoveNetwork(network.id))
            removed.append(network.name)
    return {"NetworksDeleted": removed or None}


@route("GET", "/networks/{id}")
def inspect(request: Request, network: str) -> Answer:
    if request.text("scope", "local") != "local":
        raise NotFound(f"network {network[:200]} not found")
    return network_views.inspection(node.ask(op.InspectNetwork(network)))


@route("DELETE", "/networks/{id}")
def remove(_: Request, network: str) -> Answer:
    with answers.refusing(Forbidden):
        node.ask(op.RemoveNetwork(network))
    return None


def endpoint(network: str, settings: Fields) -> Endpoint:
    """Reads Docker's EndpointSettings. Compose writes the address in two places."""
    addresses = settings.part("IPAMConfig")
    address = addresses.text("IPv4Address") or settings.text("IPAddress")
    aliases = tuple(settings.texts("Aliases"))
    addresses.finish()
    settings.finish("IPAddress", "NetworkID")
    return Endpoint(network, aliases, address)


@route("POST", "/networks/{id}/connect")
def connect(request: Request, network: str) -> Answer:
    body = Fields(request.json())
    wanted = op.ConnectNetwork(body.text("Container"), endpoint(network, body.part("EndpointConfig")))
    body.finish()
    with answers.refusing(Forbidden):
        node.ask(wanted)
    return Response(200)


@route("POST", "/networks/{id}/disconnect")
def disconnect(request: Request, network: str) -> Answer:
    body = Fields(request.json())
    wanted = op.DisconnectNetwork(body.text("Container"), network)
    body.finish("Force")
    with answers.refusing(Forbidden):
        node.ask(wanted)
    return Response(200)
