"""Copies images between the engine and the user's store. Where both have a name, the one that got it last wins."""

import contextlib
import hashlib
import json
import os
import re
import string
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from ..common import programs
from ..common.errors import NotFound, SdockerError
from ..images import archives, configs, exports, writers
from ..images.index import Stored, listed
from ..images.library import Library
from ..images.packed import Layer, Packed
from ..plan import references
from .engine import Engine
from .layouts import Layout


def bases(dockerfile: str, arguments: Mapping[str, str]) -> list[str]:
    """Returns the names that a Dockerfile may take images by. A wrong guess costs only a look."""
    text = re.sub(r"\\[ \t]*\r?\n", " ", dockerfile)
    values = dict(arguments)
    for name, default in re.findall(r"(?im)^\s*ARG\s+(\w+)=(\S*)", text):
        values.setdefault(name, string.Template(default.strip("\"'")).safe_substitute(values))
    text = re.sub(r"\$\{(\w+):-([^}]*)\}", lambda match: values.get(match[1]) or match[2], text)
    stages = {name.lower() for name in re.findall(r"(?im)^\s*FROM\s.*\sAS\s+(\S+)", text)} | {"scratch"}
    names = re.findall(r"(?im)(?:^\s*FROM\s+(?:--\S+\s+)*|[-,=]from=)([^\s,]+)", text)
    found = (string.Template(name).safe_substitute(values) for name in names)
    return [*dict.fromkeys(name for name in found if name not in stages and not name.isdecimal())]


def engine_name(name: str) -> str:
    """Returns the engine's name for an image. Docker gives a digest only to what it has pulled, so that gets a tag."""
    parsed = references.parse(name)
    if parsed.digest:
        return f"{parsed.short_repository}:{parsed.digest.replace(':', '-')}"
    return f"{parsed.short_repository}:{parsed.tag or 'latest'}"


class Named(NamedTuple):
    """The image that a name has on one side, and when it got the name."""

    id: str
    seconds: float


class Base(NamedTuple):
    """An image that `run` knows by this ID, with the layers and the history that the engine was given for it."""

    id: str
    layers: list[str]
    history: list[object]


class Exchange:
    def __init__(self, engine: Engine, library: Library) -> None:
        self.engine = engine
        self.library = library

    def _docker(self, words: Sequence[str], given: Iterable[bytes] = ()) -> Iterator[bytes]:
        env = self.engine.environment(os.environ)
        return programs.output([self.engine.docker, *words], "`sdocker engine logs` may have more", given, env=env)

    def in_engine(self, name: str) -> Named | None:
        found = self.engine.ask("image", "inspect", "--", name if references.is_id(name) else engine_name(name))
        if not found:
            return None
        stamp = found[0]["Metadata"].get("LastTagTime", "")
        fraction = re.search(r"\.[0-9]+", stamp)
        return Named(found[0]["Id"], configs.created({"created": stamp}) + float(fraction[0] if fraction else 0))

    def _in_library(self, name: str) -> Named | None:
        stored = self.library.find(name)
        if stored and stored.name:
            return Named(stored.entry.id, os.path.getmtime(stored.store.name_path(stored.name.name)))
        # The node's own images have no date of naming.
        try:
            found = self.library.inspect(name)
        except NotFound:
            return None
        return Named(str(found["Id"]), configs.created({"created": found.get("Created")}))

    def _note(self, kind: str, *key: str) -> str:
        directory = f"{self.engine.places.data}/{kind}"
        os.makedirs(directory, exist_ok=True)
        return f"{directory}/{hashlib.sha256(json.dumps(key).encode()).hexdigest()}"

    def _mark_equal(self, name: str, ours: Named, theirs: Named) -> None:
        """Notes that two images are copies of each other, as a copy has another ID."""
        with open(self._note("copies", ours.id, theirs.id), "w"):
            pass
        with open(self._note("last-copy", engine_name(name)), "w") as file:
            file.write(f"{ours}\n{theirs}")

    def newer(self, name: str) -> Literal["library", "engine", "same"] | None:
        """Returns the side that has the newer image of this name, or None if neither has one."""
        ours = self._in_library(name)
        theirs = self.in_engine(name)
        if not theirs:
            return "library" if ours else None
        if not ours:
            return "engine"
        if ours.id == theirs.id or os.path.exists(self._note("copies", ours.id, theirs.id)):
            return "same"
        # If only one side has changed since the last copy, the file server's clock needn't agree with the node's.
        with contextlib.suppress(FileNotFoundError), open(self._note("last-copy", engine_name(name))) as file:
            copied = file.read().splitlines()
            if str(ours) in copied:
                return "engine"
            if str(theirs) in copied:
                return "library"
        return "library" if ours.seconds > theirs.seconds else "engine"

    def usable(self, names: Iterable[str]) -> list[str]:
        """Returns those of the texts that are names which the policy allows. Docker reports the others itself."""
        found = []
        for name in dict.fromkeys(names):
            with contextlib.suppress(SdockerError):
                if not references.is_id(name) and self.library.allowed(name):
                    found.append(name)
        return found

    def _packed(self, name: str) -> Packed:
        return exports.unmeasured(self.library.readable(name))

    @contextlib.contextmanager
    def _saved(self, name: str) -> Iterator[Packed]:
        with archives.opened(name, self._docker(["save", "--", name])) as (image, *_):
            yield image

    @contextlib.contextmanager
    def _scratch_layout(self, image: Packed) -> Iterator[Layout]:
        with tempfile.TemporaryDirectory(dir=self.engine.places.data) as scratch:
            layout = Layout(f"{scratch}/layout")
            layout.write(image, self.engine.owners())
            yield layout

    def _note_base(self, layout: Layout, library_id: str) -> None:
        """Notes the layers by which the engine knows an image, so that what is built on it can share its files."""
        config = layout.config()
        partial = f"{layout.path}/base"
        with open(partial, "w") as file:
            json.dump(Base(library_id, config["rootfs"]["diff_ids"] or [], config.get("history") or []), file)
        os.rename(partial, self._note("bases", library_id))

    def _bases(self) -> Iterator[Base]:
        directory = f"{self.engine.places.data}/bases"
        for name in listed(directory):
            with open(f"{directory}/{name}") as file:
                yield Base(*json.load(file))

    def _trusted(self, name: str) -> str:
        """Returns a name for the same image, which is pulled anew if an earlier release may have merged it wrongly."""
        stored = self.library.find(name)
        if not (stored and stored.is_unverified() and stored.name and stored.name.digest):
            return name
        pinned = f"{references.parse(name).repository}@{stored.name.digest}"
        try:
            self.library.pull(pinned)
        except SdockerError as error:
            self.library.user.warn(error.message)
            return name
        return pinned

    def _layout(self, image_id: str, source: Callable[[], contextlib.AbstractContextManager[Packed]]) -> Layout:
        """Returns the image's layout, which is written once in a job."""
        lasting = Layout(self._note("layouts", image_id))
        if not os.path.exists(lasting.path):
            with source() as image, self._scratch_layout(image) as layout:
                self._note_base(layout, image_id)
                # Another step may have been quicker.
                with contextlib.suppress(OSError):
                    os.rename(layout.path, lasting.path)
        return lasting

    def stored_base(self, name: str) -> Layout | None:
        """Returns the image that `run` knows by this name as a layout. The engine need not run."""
        name = self._trusted(name)
        found = self._in_library(name)
        return self._layout(found.id, lambda: contextlib.nullcontext(self._packed(name))) if found else None

    def base(self, name: str) -> Layout | None:
        """Returns the newest image of this name as a layout. Given only the name, BuildKit would ask a registry."""
        if self.newer(name) != "engine":
            return self.stored_base(name)
        found = self.in_engine(name)
        return self._layout(found.id, lambda: self._saved(engine_name(name))) if found else None

    def put(self, name: str) -> None:
        """Copies an image that `run` knows into the engine."""
        ours = self._in_library(name)
        if ours is None:
            raise NotFound(f"No such image: {name}", "`sdocker images` lists those that you can run here")
        self.library.user.progress(f"copying {name} into the job's Docker as {engine_name(name)}")
        with self._scratch_layout(self._packed(name)) as layout:
            self._note_base(layout, ours.id)
            b"".join(self._docker(["load", "--quiet"], archives.for_docker([layout.packed(engine_name(name))])))
        if loaded := self.in_engine(name):
            self._mark_equal(name, ours, loaded)

    def update(self, names: Iterable[str]) -> None:
        """Copies those images into the engine that it lacks, or has in an older version."""
        for name in self.usable(names):
            if self.newer(name) == "library":
                self.put(name)

    def refresh(self) -> None:
        """Updates the engine's images whose names have since gone to other images in a store."""
        listing = self.engine.call("image", "ls", "--format={{.Repository}}:{{.Tag}}", capture_output=True)
        self.update(filter(self.library.find, self.usable(listing.stdout.split())))

    def get(self, name: str) -> None:
        """Copies an image of the engine's into the store."""
        found = self.in_engine(name)
        if found is None:
            hint = "`sdocker with-docker docker images` lists them"
            raise NotFound(f"No such image in the job's Docker: {name}", hint)
        names = [] if references.is_id(name) else [self.library.new_name(name)]
        with self._saved(found.id) as image:
            stored = self.store(image, names)
        ours = self._in_library(name) if names else None
        if ours and ours.id == stored.entry.id:
            self._mark_equal(name, ours, found)

    def _on_stored_base(self, writer: writers.Writer, image: Packed) -> tuple[Packed, int]:
        """Puts the store's own layers of the image's base in place of the engine's, and returns their number too."""
        config = json.loads(image.config)
        layers = config["rootfs"]["diff_ids"] or []
        below = [base for base in self._bases() if layers[: len(base.layers)] == base.layers]
        if not below:
            return image, 0
        # Images that differ only in their settings have the same layers.
        history = config.get("history") or []
        base = max(below, key=lambda base: (len(base.layers), history[: len(base.history)] == base.history))
        stored = self.library.find(base.id)
        if stored is None or stored.is_unverified() or not stored.is_whole():
            return image, len(base.layers)
        stored = writer.add_stored(stored)
        own = stored.layers()
        config["rootfs"]["diff_ids"] = [*own, *layers[len(base.layers) :]]
        own_history = stored.config().get("history") or [{"created_by": "sdocker"} for _ in own]
        config["history"] = [*own_history, *history[len(base.history) :]]
        blobs = dict(enumerate(stored.entry.blobs))
        unread = [Layer(lambda: iter(()), blob=blobs.get(index)) for index in range(len(own))]
        shared = Packed(json.dumps(config).encode(), [*unread, *image.layers[len(base.layers) :]])
        # The store can't find a base's files by its layers once it has joined some of them.
        if any(layer in unread for layer in writer.lacking(shared)):
            return image, len(base.layers)
        return shared, len(own)

    def store(self, image: Packed, names: Sequence[str]) -> Stored:
        """Adds an image that the engine has made to the store."""
        with self.library.writing() as writer:
            image, below = self._on_stored_base(writer, image)
            stored = writer.add_packed(Packed(image.config, image.layers, names), base_layers=below)
            self.library.name(writer, stored, names)
        return stored
