"""What the epilog does when a job's containers are still there."""

import contextlib

from ..common.errors import SdockerError, tell
from ..runtime.api import Refused, Unreachable
from ..wire import config as configuration
from . import reaper, records


def clean(job: int) -> bool:
    """False if a container that holds a GPU can't be removed. A dead Docker alone holds no GPU."""
    config = configuration.Config()
    with contextlib.suppress(SdockerError):
        config = configuration.read()
    config = reaper.impatient(config)
    docker_answers, clear = True, True
    for record in filter(None, map(records.load, records.names(job))):
        try:
            if docker_answers:
                reaper.finish(config, record, grace=0, forget=True)
            else:
                reaper.stop(record, grace=0)
        except Unreachable as error:
            docker_answers = False
            tell(f"warning: {error.message}; job {job}'s containers have ended, and sdockerd will remove them later")
        except SdockerError as error:
            if isinstance(error, Refused) and error.status == 409:
                continue  # Its processes have ended, and Docker is still deleting its files.
            clear = clear and not record.gpus
            held = f", which holds {', '.join(record.gpus)}" * bool(record.gpus)
            level = "error" if record.gpus else "warning"
            tell(f"{level}: can't remove the container {record.container}{held}: {error.message}")
    return clear
