"""Finds the policy.json by which skopeo decides whether to accept an image."""

import os
import re
from dataclasses import dataclass

SYSTEM_PATHS = ("/etc/containers/policy.json", "/usr/share/containers/policy.json")


@dataclass(frozen=True)
class Policy:
    path: str = ""
    # Whether it could refuse any image.
    is_strict: bool = False
    names_the_hub: bool = False

    @property
    def option(self) -> str:
        return f"--policy={self.path}" if self.path else "--insecure-policy"


def policy() -> Policy:
    """Returns the user's policy, or else the node's. Where there is none, every image is accepted, as by Docker."""
    own = os.path.expanduser("~/.config/containers/policy.json")
    for path in filter(os.path.lexists, (own, *SYSTEM_PATHS)):
        try:
            with open(path, errors="replace") as file:
                text = file.read()
        except OSError:
            # skopeo will fail on it too, and say why.
            text = ""
        kinds = set(re.findall(r'"type"\s*:\s*"([^"]*)"', text))
        return Policy(path, kinds != {"insecureAcceptAnything"}, "docker.io" in text)
    return Policy()
