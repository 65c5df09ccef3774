"""The files of an image store.

names/NAME=ARCH    A Name. Version 1 left out the architecture.
images/ID          An Entry.
layers/KEY.sqsh    One or more of an image's layers, with overlayfs's whiteouts for what they delete.
pins/JOB.…         Links whose texts are the image that a job uses, or the Version that a step has agreed on.
build-cache/2/     BuildKit's cache, which images/build_cache.py describes.
claims/, partial/  The files of fetches and writes that are under way.
"""

from ..common.frozen import dataclass

# A part of an image that is named by its content, and so never changes.
LAYER = "layer:"
MAX_FILES = 8


@dataclass(frozen=True)
class Name:
    name: str
    id: str
    # The manifest's, if it was pulled. For an image made of a file, the file's version.
    digest: str
    # These two are here so that a listing needs no other file.
    created: int
    size: int
    architecture: str
    version: int = 2


@dataclass(frozen=True)
class LayerFile:
    key: str
    # How many of the config's layers it has.
    layers: int


@dataclass(frozen=True)
class Blob:
    """A layer as the registry that it was pulled from has it."""

    repository: str
    media_type: str
    digest: str
    size: int


@dataclass(frozen=True)
class Entry:
    id: str
    # OCI's JSON.
    config: str
    # The lowest first.
    files: tuple[LayerFile, ...]
    # One for each of the config's lowest layers, as far as those were pulled.
    blobs: tuple[Blob, ...] = ()
    # It has files that version 1 wrote, which may lack some of what their layers had.
    is_unverified: bool = False
    # The keys of the files that it had before it was written again. A job may still be reading those.
    former_files: tuple[str, ...] = ()
    version: int = 2


@dataclass(frozen=True)
class BuildRecord:
    """What the build cache has of a project's last build. Its digests lack the `sha256:`."""

    # The ID of the image that was built.
    image: str
    manifest: str
    # Their sizes, by their digests.
    blobs: dict[str, int]
    version: int = 2


@dataclass(frozen=True)
class Version:
    """The version of an image that the first rank of a step found."""

    fingerprint: str
    id: str
    digest: str
    node: str
    version: int = 1


@dataclass(frozen=True)
class Places:
    """What the policy and the node say about stores and fetching."""

    template: str
    site_stores: tuple[str, ...]
    # The user's cache on this node, if release 0.2 has left one. Nothing is added to it.
    cache: str
    max_size: int
    max_files: int
    stall_seconds: int
    mirrors: tuple[str, ...]
    # Registries and networks that are reached without TLS.
    insecure: tuple[str, ...]
