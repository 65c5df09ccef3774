"""The container's passwd and group files: the image's, with the caller in front."""

import re

from ..wire.values import Identity


def _field(text: str) -> str:
    return re.sub(r"[:\n]", "_", text)


def _merge(own: list[str], image: str) -> str:
    names = {line.partition(":")[0] for line in own}
    kept = [line for line in image.split("\n") if line and line.partition(":")[0] not in names]
    return "".join(f"{line}\n" for line in own + kept)


def passwd(image: str, user: Identity) -> str:
    # The caller's own shell may be missing from the image; root's is there if any is.
    root = re.search(r"^root:.*:(/[^:\n]*sh)$", image, re.MULTILINE)
    name = _field(user.name)
    return _merge(
        [f"{name}:x:{user.uid}:{user.gid}:{name}:{_field(user.home)}:{root[1] if root else '/bin/sh'}"], image
    )


def group(image: str, user: Identity) -> str:
    return _merge([f"{_field(name)}:x:{gid}:{_field(user.name)}" for gid, name in user.group_names], image)
