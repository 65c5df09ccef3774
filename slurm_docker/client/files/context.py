"""A build's context, as an archive."""

import os
import tarfile
from collections.abc import Iterator

from ...common import streams
from ...common.errors import SdockerError
from ...runtime import builds


def archive(directory: str) -> Iterator[bytes]:
    describer = tarfile.open(os.devnull, "w")  # noqa: SIM115
    try:
        patterns = []
        if os.path.exists(ignored := f"{directory}/.dockerignore"):
            with open(ignored, encoding="utf-8-sig", errors="surrogateescape") as text:
                patterns = [line for line in map(str.strip, text) if line and not line.startswith("#")]
        for name in builds.context_names(directory, patterns):
            info = describer.gettarinfo(os.path.join(directory, name), name)
            if info and info.isreg():
                with open(os.path.join(directory, name), "rb") as file:
                    yield from streams.entry(info, streams.chunks_of(file, info.size))
            elif info:
                yield from streams.entry(info)
    except (OSError, EOFError) as error:
        raise SdockerError(f"can't read the build's context: {error}", "list that file in .dockerignore") from None
    finally:
        describer.close()
    yield streams.TAR_END
