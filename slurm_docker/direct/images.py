"""Gets the image that a request names into the node's Docker: from a registry, from a file, or as a copy."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from ..common import streams
from ..common.errors import SdockerError
from ..common.frozen import replace
from ..images import archives, claims, enroot_files
from ..images.callbacks import User
from ..images.index import Store
from ..images.packed import Packed
from ..plan import references, settings
from ..plan.model import EMPTY_IMAGE
from ..plan.references import PRIVATE
from ..wire.config import Config
from ..wire.run import FILE_IMAGE, RunRequest
from ..wire.values import Identity, Image
from . import copy, pull
from .api import Docker
from .state import StateDirectory


def _names(inspected: dict[str, Any]) -> Iterator[references.Reference]:
    for name in (inspected.get("RepoTags") or []) + (inspected.get("RepoDigests") or []):
        with contextlib.suppress(SdockerError):
            yield references.parse(name)


class Images:
    def __init__(self, config: Config, docker: Docker, state: StateDirectory, user: User) -> None:
        self.config = config
        self.docker = docker
        self.state = state
        self.user = user

    def _find(self, name: str) -> Image | None:
        found = self.docker.inspect_image(name)
        # Docker also takes a name for the start of an ID, and a digest for an ID.
        if found is None or str(references.parse(name)) not in map(str, _names(found)):
            return None
        return settings.of_config(name, found["Id"], found.get("Config") or {})

    def _made_once(self, name: str, make: Callable[[], None], again: bool = False) -> Image:
        """Returns the image of this name. If it is missing, one of the tasks that want it makes it."""

        def work(_tell: object) -> None:
            if again or not self._find(name):
                make()

        if not again and (image := self._find(name)):
            return image
        claims.once(Store(self.state.directory), name, work, self.user.progress)
        if image := self._find(name):
            return image
        raise SdockerError(f"{name} was removed from Docker just after it got there", "try again")

    def _by_id(self, text: str) -> Image:
        """Finds an image by its ID. The policy is about names, so the image needs one that it allows."""
        found = self.docker.inspect_image(text) or {}
        if any(not references.refusal(name, self.config) for name in _names(found)):
            return settings.of_config(text, found["Id"], found.get("Config") or {})
        raise SdockerError(f"no image that you may run has the ID {text} on this node", "use a name")

    def _by_name(self, request: RunRequest) -> Image:
        reference = references.parse(request.image)
        if refusal := references.refusal(reference, self.config):
            raise refusal
        name = str(reference)
        if request.pull == "never" or request.dry_run:
            image = self._find(name)
            if image is None and request.pull == "never":
                raise SdockerError(f"the image {request.image} is not on this node", "leave out --pull never")
            return image or Image(name, "")

        def fetch() -> None:
            login = self.user.login(reference.registry)
            pull.pull(self.docker, reference, login, self.config.images.pull_stall_seconds, self.user.progress)

        return self._made_once(name, fetch, request.pull == "always")

    def _of_file(self, request: RunRequest) -> Image:
        references.check_files_allowed(self.config)
        _, version, path = request.image.split(":", 2)
        tag = f"{PRIVATE}/{os.getuid()}/file:{version}"

        def load() -> None:
            self.user.progress(f"importing {path} on {os.uname().nodename}")
            source = (
                contextlib.nullcontext(enroot_files.read(path)) if request.is_squashfs else archives.only_image(path)
            )
            with source as packed:
                # It gets only our tag, whatever names the user's file holds.
                archive = archives.for_docker([Packed(packed.config, packed.layers, [tag])])
                list(self.docker.events("/images/load", data=streams.gathered(archive)))

        image = self._find(tag) if request.dry_run else self._made_once(tag, load)
        return replace(image or Image("", ""), name=path)

    def _import_empty(self) -> None:
        with self.docker.call() as client:
            client.import_image_from_data(streams.TAR_END, *EMPTY_IMAGE.split(":"))

    def obtain(self, request: RunRequest) -> Image:
        """Returns the request's image. In a dry run, one that is not there yet has no ID."""
        if request.image == EMPTY_IMAGE:
            return self._made_once(EMPTY_IMAGE, self._import_empty)
        if request.image.startswith(FILE_IMAGE):
            return self._of_file(request)
        if references.is_id(request.image):
            return self._by_id(request.image)
        return self._by_name(request)

    def owned(self, image: Image, owner: Identity, job: int) -> Image:
        """Returns the image with a copy of its files that belongs to `owner`."""
        tag = f"{PRIVATE}/{owner.uid}/copy/{owner.gid}:{image.id.rpartition(':')[2]}"

        def make() -> None:
            self.user.progress(f"making your writable copy of {image.name}, once for this node")
            copy.make(self.docker, image, owner, job, tag)

        return replace(image, copy=self._made_once(tag, make).id, owner=f"{owner.uid}:{owner.gid}")
