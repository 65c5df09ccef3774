"""The images in the node's Docker that a user sees: the public ones, and those that release 0.1 kept for that user."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from ..common.errors import NotFound, SdockerError
from ..plan import references
from ..plan.references import Reference
from ..runtime import images
from ..runtime.api import Engine, Refused
from ..runtime.images import Stored
from ..runtime.statedir import StateDirectory
from ..wire.config import Config
from ..wire.operations import ImageInfo
from ..wire.run import FILE_IMAGE
from ..wire.store import AgreeOnVersion, FindImage, FoundImage, Places, Version
from ..wire.values import Image, Login
from . import holds
from .cache import ImageCache
from .space import require_space

SHOWN = ("Id", "Comment", "Created", "Author", "Config", "Architecture", "Variant", "Os", "Size", "RootFS")


class Peer(Protocol):
    """The user's process, as far as planning needs it."""

    def progress(self, line: str) -> None:
        """With "", this only learns whether the user is still there."""

    def warn(self, text: str) -> None:
        """Also if the user has asked for no progress."""

    def login(self, registry: str) -> Login | None: ...
    def upload(self, image: str = "") -> Iterator[bytes]: ...

    def find_image(self, question: FindImage) -> FoundImage: ...

    def agree(self, question: AgreeOnVersion) -> Version: ...
    def usable(self, devices: Sequence[str]) -> Sequence[str]: ...


class Found(NamedTuple):
    stored: Stored
    # The name that it was found by, unless that was its ID, and Docker's name for that.
    name: Reference | None
    tag: str
    is_own: bool

    @property
    def image(self) -> Image:
        return self.stored.image


Seen = TypeVar("Seen", bound=Found | Stored | None)


def _is_private(tag: str) -> bool:
    return tag.startswith(f"{references.PRIVATE}/")


class ImageStore:
    def __init__(
        self,
        config: Config,
        engine: Engine,
        state: StateDirectory,
        cache: ImageCache,
        uid: int,
        peer: Peer,
        places: Callable[[], Places] | None = None,
    ) -> None:
        """Direct mode has no `places`, and so no stores."""
        self.places = places
        self.config, self.state, self.cache, self.uid, self.peer = config, state, cache, uid, peer
        self.engine = engine
        self.held = contextlib.ExitStack()

    def hold(self, image_id: str) -> None:
        self.held.enter_context(self.cache.holding(image_id, self.uid))

    def take(self, look: Callable[[], Seen]) -> Seen:
        """Looks an image up and holds it. Looks again if an eviction came between the two."""
        held = ""
        while True:
            before, seen = self.cache.evictions, look()
            if seen is None or seen.image.id == held:
                return seen
            self.hold(held := seen.image.id)
            if self.cache.evictions == before:
                return seen

    def make_room(self, coming: int = 0) -> None:
        self.cache.make_room(self.engine, self.config, coming)
        require_space(self.engine, self.config, coming=coming)

    def require_fit(self, size: int) -> None:
        """For a size that is only announced, and so must evict nothing."""
        try:
            require_space(self.engine, self.config, coming=size)
        except SdockerError:
            ours = [each["Size"] for each in images.listing(self.engine) if self.cache.names(each["Id"]) is not None]
            require_space(self.engine, self.config, coming=max(0, size - sum(ours)))

    def allowed(self, text: str) -> Reference:
        name = references.parse(text)
        if refusal := references.refusal(name, self.config):
            raise refusal
        return name

    def own(self, name: Reference) -> Found | None:
        try:
            tag = references.private_tag(self.uid, name)
        except SdockerError:
            return None
        stored = images.find(self.engine, tag)
        return stored and Found(stored, name, tag, True)

    def public(self, name: Reference) -> Found | None:
        stored = images.find(self.engine, str(name))
        if stored is None:
            return None
        # Docker also takes a name for the start of an ID, and a digest for an ID.
        if not any(str(references.parse(known)) == str(name) for known in (*stored.tags, *stored.digests)):
            return None
        return Found(stored, name, str(name), False)

    def names(self, tags: list[str]) -> dict[str, Reference]:
        """Those of Docker's tags that the user sees, with the name of each."""
        found = {}
        for tag in tags:
            with contextlib.suppress(SdockerError):
                name = references.of_private_tag(self.uid, tag) or references.parse(tag)
                if not references.refusal(name, self.config):
                    found[tag] = name
        return found

    def file_tag(self, text: str) -> str:
        """For the name of a file. Its key is the client's word, and a false one can mislead only its own user."""
        file = re.fullmatch(rf"{FILE_IMAGE}([0-9a-f]{{32}}):/.{{0,4096}}", text, re.DOTALL)
        return f"{references.PRIVATE}/{self.uid}/file:{file[1]}" if file else ""

    def find(self, text: str) -> Found | None:
        if tag := self.file_tag(text):
            references.check_files_allowed(self.config)
            stored = images.find(self.engine, tag)
            return stored and Found(stored, Reference("file", text.split(":", 2)[2].lstrip("/")), tag, True)
        if references.is_id(text):
            stored = images.find(self.engine, text)
            return Found(stored, None, stored.image.id, False) if stored and self.names(stored.tags) else None
        name = self.allowed(text)
        return self.own(name) or self.public(name)

    def get(self, text: str) -> Found:
        if found := self.find(text):
            return found
        raise NotFound(
            f"No such image: {text.split(':', 2)[2] if self.file_tag(text) else text}",
            f"`sdocker images` lists those that you can run on {os.uname().nodename}",
        )

    def name(self, image_id: str, name: Reference) -> None:
        images.tag(self.engine, image_id, references.private_tag(self.uid, name))

    def _own_names(self, found: Found) -> dict[str, Reference]:
        """The one that it was found by, or if that was its ID, all of them."""
        if found.name:
            return {found.tag: found.name} if found.is_own else {}
        return {tag: name for tag, name in self.names(found.stored.tags).items() if _is_private(tag)}

    def remove(self, text: str, force: bool) -> list[str]:
        """Returns the lines to print. A public name stays, as it is the other users' too."""
        found = self.get(text)
        own, is_used = self._own_names(found), found.image.id in self.cache.in_use()
        in_use = SdockerError(f"a container uses the image {text}", "remove that first, or add --force")
        if not own:
            self.peer.progress(f"{text} stays for the node's other users, as it is public")
        elif is_used and not force and {*found.stored.tags} <= {*own}:
            raise in_use
        lines = []
        for tag, name in own.items():
            try:
                done = images.remove(self.engine, tag, force)
            except Refused as error:
                raise in_use if error.status == 409 else error from None
            if not is_used and any("Deleted" in each for each in done):
                holds.release(self.engine, found.image.id)
            lines += [
                f"Untagged: {name.short if not self.file_tag(text) else f'/{name.path}'}",
                *(f"Deleted: {each['Deleted']}" for each in done if "Deleted" in each),
            ]
        return lines

    def listing(self) -> tuple[ImageInfo, ...]:
        rows: dict[str, ImageInfo] = {}
        for entry in images.listing(self.engine):
            for tag, name in self.names(entry["RepoTags"]).items():
                if _is_private(tag) or str(name) not in rows:
                    digest = name.digest or images.digest_among(entry.get("RepoDigests") or [], name)
                    rows[str(name)] = ImageInfo(
                        name.short_repository, name.tag, digest, entry["Id"], entry["Created"], entry["Size"]
                    )
        return tuple(sorted(rows.values(), key=lambda row: -row.created))

    def inspect(self, text: str) -> dict[str, Any]:
        stored = self.get(text).stored
        names = self.names(stored.tags).values()
        repositories = {name.short_repository for name in names}
        digests = [name.short for name in names if name.digest]
        return {
            "Id": stored.image.id,
            "RepoTags": sorted({name.short for name in names if not name.digest}),
            "RepoDigests": digests + [known for known in stored.digests if known.partition("@")[0] in repositories],
            **{key: stored.details[key] for key in SHOWN if key in stored.details},
        }
