"""What the epilog does when a job's containers are still there. It needs no sdockerd."""

import contextlib

from ..common.errors import SdockerError, tell
from ..runtime.api import EngineMemory, Refused, Unreachable
from ..wire import config as configuration
from ..wire.config import Config
from ..wire.container_record import Record
from .lifecycle import Lifecycle
from .reaper import impatient
from .records import Records, in_docker
from .supervisor import Supervisor


def _complain(record: Record, error: SdockerError) -> None:
    name = in_docker(record)
    if record.gpus:
        tell(f"error: can't remove the container {name}, which holds {', '.join(record.gpus)}: {error}")
    else:
        tell(f"warning: can't remove the container {name}: {error}")


def forget_job(lifecycle: Lifecycle, config: Config, job: int) -> bool:
    """False if a container that holds a GPU can't be removed. A dead Docker alone holds no GPU."""
    docker_answers, clear = True, True
    for record in lifecycle.records.each(job):
        try:
            if docker_answers:
                lifecycle.forget(config, record.container)
            else:
                lifecycle.supervisor(record).kill()
        except Unreachable as error:
            docker_answers = False
            tell(f"warning: {error.message}; job {job}'s containers have ended, and sdockerd will remove them later")
        except SdockerError as error:
            if isinstance(error, Refused) and error.status == 409:
                continue  # Its processes have ended, and Docker is still deleting its files.
            # A record that can't be read may be that of a container with GPUs.
            clear = clear and not record.gpus and record.state != "unknown"
            _complain(record, error)
    return clear


def clean(job: int) -> bool:
    config = Config()
    with contextlib.suppress(SdockerError):
        config = configuration.read()
    return forget_job(Lifecycle(Records(), EngineMemory(), Supervisor), impatient(config), job)
