"""The images of the node's Docker, which sdockerd converts into a store that all users can read."""

import os
from collections.abc import Callable

from ..common import delegation
from ..common.errors import SdockerError, tell
from ..plan import references
from ..wire import config as policy
from ..wire import schema, sdockerd
from ..wire import site as requests
from ..wire.config import Config
from ..wire.site import NodeImage, NodeImages
from . import places
from .index import Store, Stored, Stores


def _ask_docker(name: str = "") -> NodeImages:
    try:
        return schema.load(NodeImages, sdockerd.ask(requests.FindNodeImages(name)))
    except sdockerd.Down:
        return NodeImages(is_stopped=True)


def _whole_name(text: str) -> str:
    return text if references.is_id(text) else str(references.parse(text))


def converted(text: str, config: Config) -> Stored | None:
    """Returns what the node's store has under this name or ID, whatever Docker has now."""
    stored = Store(requests.node_store(config)).find(_whole_name(text))
    return stored if stored and stored.is_whole() else None


def locate(text: str) -> NodeImage | None:
    """Returns what Docker has under this name or ID, and converts nothing."""
    return next(iter(_ask_docker(_whole_name(text)).images), None) if sdockerd.is_installed() else None


def find(text: str, progress: Callable[[str], None] = tell, config: Config | None = None) -> Stored | None:
    """Returns the image that Docker has under this name or ID, converted if this is its first use on the node."""
    if not sdockerd.is_installed():
        return None
    config = config or policy.read()
    known = converted(text, config)
    answer = _ask_docker(_whole_name(text))
    if answer.is_stopped:
        return known
    if not answer.images:
        # Otherwise the name would be back whenever Docker is stopped.
        if known and known.name:
            sdockerd.ask(requests.UpdateNodeStore())
        return None
    image = answer.images[0]
    if image.is_private:
        return _move_to_own_store(image, config, progress)
    if known and known.entry.id == image.id:
        return known
    if not converted(image.id, config):
        progress(f"converting {text} from the Docker of {os.uname().nodename}, once for all its users")
    sdockerd.ask(requests.UpdateNodeStore(_whole_name(text)))
    return converted(text, config)


def listing(config: Config) -> list[NodeImage]:
    """Returns Docker's images, with the caller's private ones first. While it is stopped, those that were converted."""
    if not sdockerd.is_installed():
        return []
    answer = _ask_docker()
    if not answer.is_stopped:
        return sorted(answer.images, key=lambda image: not image.is_private)
    names = Store(requests.node_store(config)).names()
    allowed = [name for name in names if not references.refusal(references.parse(name.name), config)]
    return [NodeImage(name.name, name.id, name.digest, name.created, name.size) for name in allowed]


def _move_to_own_store(image: NodeImage, config: Config, progress: Callable[[str], None]) -> Stored:
    """Takes a private image of release 0.1 out of Docker. Its tag there goes only when the store has all of it."""
    delegation.leave_to_task()
    from . import archives, claims, writers

    stores = Stores(places.of_node(config))

    def move(tell_others: Callable[[str], None]) -> None:
        if stores.own.find(image.name):
            return
        tell_others(f"moving {image.name} from the Docker of {os.uname().nodename} into {stores.own.path}")
        archive = sdockerd.download(requests.SavePrivateImage(image.name))
        with writers.opened(stores.own, stores.places) as writer, archives.opened(image.name, archive) as (packed, *_):
            writer.name(writer.add_packed(packed, image.id), image.name, image.digest)
        sdockerd.ask(requests.RemovePrivateImage(image.name))

    claims.once(stores.own, image.name, move, progress)
    stored = stores.own.find(image.name)
    if stored is None or stored.entry.id != image.id:
        hint = "give that one another name with `sdocker tag`, remove this name, and try again"
        raise SdockerError(f"{image.id[7:19]} can't move into your store, where another image is {image.name}", hint)
    return stored
