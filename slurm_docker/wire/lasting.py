"""The files of what lasts beyond a job. They are in the user's store, beside its images.

volumes/NAME/record   A Volume.
volumes/NAME/_data/   Its files.
kept/NAME/record      A Kept container.
kept/NAME/images/     An empty directory for each image that it needs, named by the ID. Cleaning reads only these.
*/NAME/pins/          A link for each container that is using it, named JOB.CLUSTER.ID. Its text starts with the node.
"""

from ..common.frozen import dataclass

# The process of a save prints the paths that it has missed, each with a NUL, and then this.
SAVED = b"saved"


@dataclass(frozen=True)
class Volume:
    name: str
    # In seconds since 1970.
    created: int
    labels: dict[str, str]
    version: int = 1


@dataclass(frozen=True)
class RunLine:
    """The command line that made a container. Later releases keep it working, as they do any other."""

    options: dict[str, tuple[str, ...]]
    arguments: tuple[str, ...]
    directory: str
    is_docker: bool


@dataclass(frozen=True)
class Kept:
    name: str
    id: str
    line: RunLine
    volumes: tuple[str, ...]
    # The ID of the image that has its files, and the keys of the files that it was made from.
    image: str
    base_files: tuple[str, ...]
    # When the image last had all of its changes, in seconds since 1970.
    saved: int
    # The job that has started it, until its last save.
    job: int
    # A ContainerInfo, only for `ps` and `inspect`.
    shown: object
    version: int = 1
