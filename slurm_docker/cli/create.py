"""`sdocker create`: a container with `run`'s flags, which waits for `start`."""

from collections.abc import Sequence

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..devices import observe
from ..task.run import ContainerSpec
from . import flags, run
from .options import parse


def for_the_api(words: Sequence[str]) -> ContainerSpec:
    """Reads the flags that a request's fields stand for."""
    return run.build(*parse(flags.RUN, words, "create"), observe.environment(), ())


def main(words: Sequence[str]) -> None:
    options, arguments = parse(flags.RUN, words, "create")
    run.show_help(options, "create")
    if options.on("--detach"):
        raise SdockerError("create takes no --detach", "`sdocker start` detaches unless it is given --attach")
    if options.on("--keep"):
        from . import kept

        kept.main(options, arguments, only_creates=True)
        return
    options.setdefault("--log-driver", ["local"])
    host = observe.environment()
    wanted = run.build(options, arguments, host, ())
    run.carry_out(replace(wanted, request=replace(wanted.request, only_creates=True)), options, host)
