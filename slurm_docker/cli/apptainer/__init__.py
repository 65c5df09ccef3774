"""The commands `apptainer` and `singularity`. They make the same requests as `sdocker`, with Apptainer's defaults."""

import importlib
from collections.abc import Mapping, Sequence

from ...common.errors import SdockerError, suggest
from ...devices import observe
from . import flags

# The release whose behaviour the tests compare with. Clients choose their flags by it.
VERSION = "1.4.5"
# The module that has each verb.
VERBS = {
    **dict.fromkeys(("exec", "run", "shell"), "actions"),
    **dict.fromkeys(("pull", "build", "inspect"), "images"),
    **dict.fromkeys(("instance start", "instance run", "instance list", "instance stop"), "instances"),
}
# Apptainer's other commands, with what to do instead.
ABSENT = {
    "overlay": flags.KEEP_HINT,
    "cache": "`sdocker images` lists what has been fetched, and `sdocker rmi` removes it",
    "push": "use `sdocker push`",
    "registry": "use `sdocker login`",
    "remote": "use `sdocker login`",
    "test": "write: apptainer exec IMAGE /.singularity.d/test",
    "run-help": "write: apptainer inspect --helpfile IMAGE",
    "instance stats": "use `sdocker stats`",
}


def split(words: Sequence[str], host: Mapping[str, str]) -> tuple[str, list[str], bool]:
    """Returns the verb, the words after it, and whether to show no progress."""
    options, rest = flags.read("", words, host)
    if options.on("--version"):
        return "--version", [], False
    if options.on("--help") or not rest:
        return "help", rest, False
    length = 2 if rest[0] == "instance" else 1
    return " ".join(rest[:length]), rest[length:], options.on("--quiet") or options.on("--silent")


def main(words: Sequence[str]) -> None:
    host = observe.environment()
    verb, rest, is_quiet = split(words, host)
    if verb == "--version":
        # Clients look for these words, under either name.
        print(f"apptainer version {VERSION}-sdocker")
    elif verb == "version":
        print(f"{VERSION}-sdocker")
    elif verb == "help" and " ".join(rest) in VERBS:
        flags.show_help(" ".join(rest))
    elif verb in ("help", "instance", "instance --help"):
        print(f"This is sdocker, with Apptainer's command line.\n\nCommands: {', '.join(VERBS)}, version\n")
        flags.show_help("")
    elif verb in VERBS:
        importlib.import_module(f".{VERBS[verb]}", __name__).main(verb, rest, host, is_quiet)
    else:
        hint = ABSENT.get(verb) or suggest(verb, [*VERBS], f"there are: {', '.join(VERBS)}, version")
        raise SdockerError(f"sdocker's apptainer has no command {verb}", hint)
