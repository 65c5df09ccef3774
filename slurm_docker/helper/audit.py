"""Appends a keeper's line to the audit log."""

import logging
import os
import time
from typing import Any

from ..wire import schema
from ..wire.config import Config
from ..wire.files import AuditLine
from ..wire.site import AppendAudit
from .callers import Caller

log = logging.getLogger(__name__)


def append(caller: Caller, told: AppendAudit, config: Config) -> None:
    """The time, the user and the job are ours. The rest is the user's word, which JSON keeps on its one line."""
    known: dict[str, Any] = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime()),
        "user": caller.account().name,
        "uid": caller.uid,
        "job": caller.place().job,
    }
    line = schema.encode(AuditLine(**known, **{name: getattr(told, name) for name in AppendAudit.__annotations__}))
    path = config.audit.file
    try:
        os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "wb", buffering=0) as file:
            file.write(line + b"\n")
    except OSError as error:
        log.error("can't write to %s (%s): %s", path, error.strerror, line.decode())
