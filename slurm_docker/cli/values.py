"""The values of --gpus, --ulimit, -e, --env-file and the like."""

import re
import resource
from collections.abc import Mapping, Sequence

from ..common.errors import SdockerError, suggest, tell
from ..common.units import as_os_text, parse_duration, parse_size
from ..plan import settings
from ..plan.gpus import split_names
from ..wire.run import GpuChoice
from ..wire.values import HealthCheck
from .options import Options

# In the kernel's order, so that a name's position is its number.
LIMITS = "cpu fsize data stack core rss nproc nofile memlock as locks sigpending msgqueue nice rtprio rttime".split()
CAPABILITIES = ("gpu", "nvidia", "all", "compute", "compat32", "graphics", "utility", "video", "display", "ngx")
GPUS_HINT = "write all, a count, or device=0,1"
MAX_ENV_FILE = 1024 * 1024


def csv_fields(text: str, what: str) -> list[str]:
    import csv

    try:
        return next(csv.reader([text], strict=True), [])
    except csv.Error:
        raise SdockerError(f"{what} {text}: its quotes don't pair up", 'quote a whole field: "key=a,b"') from None


def _gpu_fields(text: str) -> dict[str, list[str]]:
    """Unlike Docker's, lists work without inner quotes too: a field with no key goes on with the one before."""
    fields: dict[str, list[str]] = {}
    key = "count"
    for field in csv_fields(text, "--gpus"):
        if "=" in field:
            key, field = field.split("=", 1)
            if key in fields or key not in ("count", "device", "driver", "capabilities"):
                raise SdockerError(f"--gpus {text}: {key!r} is unknown or repeated", GPUS_HINT)
        elif key == "driver" or (key == "capabilities" and (field.isdigit() or field == "all")):
            key = "count"
        fields.setdefault(key, []).extend(part.strip().strip("\"'") for part in field.split(","))
    return fields


def _driver_capabilities(fields: Mapping[str, list[str]], what: str) -> tuple[str, ...]:
    capabilities = tuple(fields.get("capabilities", ()))
    if unknown := {*capabilities} - {*CAPABILITIES} or {*fields.get("driver", ())} - {"nvidia", "amd", "cdi"}:
        raise SdockerError(
            f"{what}: {min(unknown)!r} is not a capability or driver", f"capabilities: {', '.join(CAPABILITIES)}"
        )
    return capabilities


def gpus(text: str) -> tuple[GpuChoice, tuple[str, ...]]:
    """Returns the choice and the driver capabilities."""
    what = f"--gpus {text}"
    fields = _gpu_fields(text)
    capabilities = _driver_capabilities(fields, what)
    count = ",".join(fields.get("count", ["all"]))
    names = fields.get("device")
    if not fields or not re.fullmatch(r"all|-1|[0-9]{1,6}", count) or (names and "count" in fields):
        raise SdockerError(f"{what}: neither a count nor a list of devices", GPUS_HINT)
    if names is not None and names != ["all"]:
        return GpuChoice(what, names=tuple(dict.fromkeys(filter(None, names)))), capabilities
    return GpuChoice(what, count=int(count) if count.isdigit() else None), capabilities


def gpu_variables(env: Mapping[str, str]) -> list[GpuChoice]:
    """Given with -e, these choose among the task's GPUs as --gpus does."""
    # ROCm reads CUDA's only if its own is not set.
    second = "HIP" if "HIP_VISIBLE_DEVICES" in env else "CUDA"
    return [
        GpuChoice(f"-e {name}={env[name]}", names=split_names(env[name]), strict=False)
        for name in (f"{maker}_VISIBLE_DEVICES" for maker in ("NVIDIA", "AMD", "ROCR", second))
        if name in env and "all" not in env[name].split(",")
    ]


def ulimit(text: str) -> tuple[int, tuple[int, int]]:
    match = re.fullmatch(r"(\w+)=(-1|unlimited|[0-9]{1,18})(?::(-1|unlimited|[0-9]{1,18}))?", text)
    if not match:
        raise SdockerError(f"--ulimit {text}: not NAME=SOFT[:HARD]", "write nofile=1024:4096, or memlock=-1")
    if match[1] not in LIMITS:
        raise SdockerError(
            f"--ulimit {text}: no limit is called {match[1]}", suggest(match[1], LIMITS, ", ".join(LIMITS))
        )
    number = LIMITS.index(match[1])
    soft, hard = (int(value.replace("unlimited", "-1")) for value in (match[2], match[3] or match[2]))
    allowed = resource.getrlimit(number)[1]
    # Modulo 2**64, the -1 of "unlimited" is the largest, as it is to the kernel.
    if soft % 2**64 > hard % 2**64:
        raise SdockerError(f"--ulimit {text}: the soft limit is above the hard one", "write the soft one first")
    if hard % 2**64 > allowed % 2**64:
        tell(f"warning: --ulimit {text} is above this task's hard limit of {allowed}, which holds; admins can raise it")
        return number, (min(soft % 2**64, allowed), allowed)
    return number, (soft, hard)


def memory(text: str) -> int:
    size = parse_size(text, "--memory")
    if 0 < size < 6 << 20:
        raise SdockerError(f"--memory {text} is less than 6 MiB", "give the unit, as in 512m")
    return size


def extra_host(text: str) -> tuple[str, str]:
    name, _, address = text.partition("=" if "=" in text else ":")
    return name, address.strip("[]")


def shortened(arguments: Sequence[str]) -> tuple[str, ...]:
    """Returns the start of a command, which is all that `ps` shows."""
    return tuple("\0".join(arguments)[:2048].split("\0")) if arguments else ()


def variable(text: str, host: Mapping[str, str], what: str = "-e") -> dict[str, str]:
    name, equals, value = text.partition("=")
    if not name:
        raise SdockerError(f"{what}: {text!r} has no name", "write NAME=VALUE, or NAME to pass on the task's")
    if equals:
        return {name: value}
    return {name: host[name]} if name in host else {}


def env_file(path: str, host: Mapping[str, str], flag: str = "--env-file") -> dict[str, str]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_ENV_FILE + 1)
    except OSError as error:
        raise SdockerError(f"can't read {flag} {path}: {error.strerror}", "it must exist on the node") from None
    if len(data) > MAX_ENV_FILE:
        raise SdockerError(f"{flag} {path} is larger than 1 MiB", "mount large data with -v")
    return parse_env_file(data, host, path)


def parse_env_file(data: bytes, host: Mapping[str, str], path: str) -> dict[str, str]:
    """As in Docker, a value is taken as it stands, quotes and trailing spaces included."""
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise SdockerError(f"{path}, line {number}: not UTF-8", "save the file as UTF-8") from None
    env: dict[str, str] = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = line.lstrip()
        if not line or line.startswith("#"):
            continue
        if "=" not in line:
            line = line.rstrip()
        name = line.partition("=")[0]
        if "\0" in line:
            raise SdockerError(f"{path}, line {number}: has a NUL character", "save the file as UTF-8")
        if re.search(r"\s", name):
            raise SdockerError(
                f"{path}, line {number}: {name[:60]!r} has a space in it", "write NAME=VALUE, with no `export`"
            )
        env |= variable(as_os_text(line), host, f"{path}, line {number}")
    return env


def health_check(options: Options) -> HealthCheck:
    given = [name for name in options if name.startswith("--health-")]
    if options.on("--no-healthcheck"):
        if given:
            raise SdockerError(f"--no-healthcheck can't go with {given[0]}", "leave one out")
        return HealthCheck(("NONE",))
    if not given:
        return HealthCheck()
    if not re.fullmatch(r"[0-9]{1,9}", retries := options.last("--health-retries", "0")):
        raise SdockerError(f"--health-retries {retries}: not a number of tries", "write 3")
    flags = (f"--health-{name}" for name in ("interval", "timeout", "start-period", "start-interval"))
    times = [parse_duration(options.last(flag, "0"), flag) for flag in flags]
    line = options.last("--health-cmd")
    return HealthCheck(("CMD-SHELL", line) if line else (), int(retries), *times)


def log_size(texts: Sequence[str]) -> int:
    """Returns the bytes that --log-opt lets a log keep."""
    given = dict(text.partition("=")[::2] for text in texts)
    return settings.log_size(given)


def pids_limit(text: str) -> int:
    if not re.fullmatch(r"-1|[0-9]{1,9}", text):
        raise SdockerError(f"--pids-limit {text}: not a number of processes", "write 100, or -1 for no limit")
    return int(text)
