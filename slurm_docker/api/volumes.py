"""The volumes of the user's store, as Docker's, and the space that the store takes."""

from typing import Any

from ..common.errors import NotFound
from ..images import cleanup, volumes
from ..plan.mounts import check_volume_name
from ..wire import operations as op
from . import answers, images, node, views
from .body import Fields
from .http import Answer, BadRequest, Request, Response, Routes

route = Routes()


@route("GET", "/volumes")
def listing(request: Request) -> Answer:
    with answers.refusing(BadRequest):
        return {"Volumes": volumes.listing(volumes.own_store(), request.filters(volumes.FILTERS)), "Warnings": None}


@route("POST", "/volumes/create")
def create(request: Request) -> Answer:
    body = Fields(request.json())
    name = body.text("Name")
    driver = body.text("Driver")
    labels = body.text_table("Labels")
    body.finish()
    if driver not in ("", "local"):
        raise NotFound(f"the volume driver {driver[:80]} is not found", "there is only local")
    if name:
        with answers.refusing(BadRequest):
            check_volume_name(name)
    return Response(201, volumes.create(volumes.own_store(), name, labels))


@route("POST", "/volumes/prune")
def prune(request: Request) -> Answer:
    """Before version 1.42 Docker took those with a name too. Here they outlast jobs, so that must be asked for."""
    removed, freed = volumes.prune(volumes.own_store(), request.filters(volumes.PRUNE_FILTERS))
    return {"VolumesDeleted": removed, "SpaceReclaimed": freed}


@route("GET", "/volumes/{name}")
def inspect(_: Request, name: str) -> Answer:
    return volumes.inspect(volumes.own_store(), name)


@route("DELETE", "/volumes/{name}")
def remove(request: Request, name: str) -> Answer:
    try:
        volumes.remove(volumes.own_store(), name)
    except NotFound:
        if not request.flag("force"):
            raise
    return None


@route("GET", "/system/df")
def usage(request: Request) -> Answer:
    """Volumes and containers are not measured, which Docker shows as a size of -1."""
    kinds = request.query.get("type") or ("image", "container", "volume")
    store = volumes.own_store()
    found: dict[str, Any] = dict.fromkeys(("Images", "Containers", "Volumes", "BuildCache"))
    if "image" in kinds:
        found |= {"LayersSize": cleanup.usage(store).size, "Images": images.summaries({})}
    if "container" in kinds:
        found["Containers"] = [views.summary(each) for each in node.ask(op.ListContainers(ended_too=True))]
    if "volume" in kinds:
        found["Volumes"] = [each | {"UsageData": {"Size": -1, "RefCount": -1}} for each in volumes.listing(store, {})]
    return found
