"""Gets the image that a request names: from a file, the user's stores, the node's Docker, or a registry."""

import hashlib
import os
from typing import TYPE_CHECKING, Literal

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..plan import references
from ..plan.model import EMPTY_IMAGE
from ..plan.references import Reference
from ..wire import config as policy
from ..wire.run import FILE_IMAGE, RunRequest
from ..wire.store import AgreeOnVersion, FindImage, FoundImage, Version
from ..wire.values import Image
from . import node_images, places
from .index import Stores

if TYPE_CHECKING:
    from .callbacks import User

Fetch = Literal["never", "missing", "always"]


class Finder:
    def __init__(self, user: "User", request: RunRequest) -> None:
        self.user = user
        self.request = request
        self.config = references.checked(policy.read())
        self.places = places.of_node(self.config)

    def _in_stores(self, text: str, fetch: Fetch) -> FoundImage | None:
        found = self.user.find_image(FindImage(text, self.places, fetch, pins=not self.request.dry_run))
        return found if found.image else None

    def _present(self, text: str) -> FoundImage | None:
        """`text` is a whole name or an ID."""
        if found := self._in_stores(text, "never"):
            return found
        stored = node_images.find(text, self.user.progress, self.config)
        return stored.found(text) if stored else None

    def _has_only_refused_names(self, image_id: str) -> bool:
        """An image in a store is not allowed by its ID if the policy refuses it by all of its names."""
        stored = Stores(self.places).find(image_id)
        names = [name.name for name in stored.store.names() if name.id == stored.entry.id] if stored else []
        return bool(names) and all(
            not name.startswith(f"{FILE_IMAGE}/") and references.refusal(references.parse(name), self.config)
            for name in names
        )

    def _by_name(self, text: str, pull: Fetch) -> FoundImage:
        is_id = references.is_id(text)
        if not is_id and (refusal := references.refusal(references.parse(text), self.config)):
            raise refusal
        if is_id and self._has_only_refused_names(text):
            raise SdockerError(f"this site's policy does not allow the image {text}", "ask the admins, or use another")
        if (is_id or pull != "always" or self.request.dry_run) and (found := self._present(text)):
            return found
        if is_id:
            raise SdockerError(f"no image that you may run has the ID {text} on this node", "use a name")
        if pull == "never":
            raise SdockerError(f"the image {text} is not on this node", "leave out --pull never")
        return (None if self.request.dry_run else self._in_stores(text, pull)) or FoundImage()

    def _agreed(self, name: Reference, found: FoundImage) -> FoundImage:
        """Returns the version that the step's first rank found, on whichever node that was."""
        assert found.image
        settings = replace(found.image, name="", id="", parts=())
        fingerprint = hashlib.sha256(ascii((settings, found.layers)).encode()).hexdigest()[:32]
        offer = Version(fingerprint, found.image.id, found.digest, os.uname().nodename)
        first = self.user.agree(AgreeOnVersion(str(name), self.places, offer))
        if first.fingerprint == fingerprint:
            return found
        cause = "it came from no registry"
        try:
            if references.is_id(first.id) and (same := self._present(first.id)):
                return same
            if first.digest:
                return self._by_name(f"{name.repository}@{first.digest}", "missing")
        except SdockerError as error:
            cause = error.message
        nodes = f"{offer.node} than on {first.node[:80]}"
        self.user.warn(f"{name.short} is another image on {nodes}, and that one can't be had: {cause}")
        return found

    def _of_file(self) -> Image:
        references.check_files_allowed(self.config)
        text = self.request.image
        path = text.split(":", 2)[2]
        if self.request.is_squashfs:
            return Image(path, f"sha256:{hashlib.sha256(os.fsencode(text)).hexdigest()}", parts=(text,))
        found = self._in_stores(text, "never" if self.request.dry_run else "missing") or FoundImage()
        return replace(found.image or Image("", ""), name=path)

    def image(self) -> Image:
        """For a dry run, an image that is not there yet has no ID."""
        request = self.request
        if request.image == EMPTY_IMAGE:
            return Image(EMPTY_IMAGE, f"sha256:{hashlib.sha256().hexdigest()}")
        if request.image.startswith(FILE_IMAGE) and ":/" in request.image:
            return self._of_file()
        name = None if references.is_id(request.image) else references.parse(request.image)
        found = self._by_name(str(name or request.image), request.pull)
        is_rank = request.task.launch and request.task.variables.get("SLURM_STEP_ID", "").isdecimal()
        if name and found.image and is_rank and not request.dry_run:
            found = self._agreed(name, found)
        return replace(found.image or Image("", ""), name=str(name or request.image))
