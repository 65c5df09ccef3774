"""POST /containers/create. Its fields become the flags of `docker create`, so that both mean the same.

cli/flags.py says what becomes of each flag. A field that is neither read here nor in ACCEPTED is refused by name.
"""

import csv
import io
import json
from collections.abc import Callable, Iterator, Sequence

from ..common.errors import NoImage, NotFound, collected, tell
from ..common.frozen import replace
from ..common.units import clean_path
from ..images import volumes
from ..images.callbacks import User
from ..plan import settings
from ..rootfs import sources
from ..task import run
from ..wire import protocol
from ..wire.run import RunRequest
from ..wire.values import HealthCheck
from . import answers, containers, networks, node, restarts
from .body import Fields, checked
from .http import Answer, BadRequest, Request, Response, Routes

# Reads the words that follow `docker create`.
Reader = Callable[[Sequence[str]], run.ContainerSpec]
Table = dict[Callable[[Fields, str], object], dict[str, str]]

# The fields that are one flag as they stand, by their types.
CONFIG: Table = {
    Fields.text: {
        "Hostname": "--hostname",
        "Domainname": "--domainname",
        "User": "--user",
        "WorkingDir": "--workdir",
        "StopSignal": "--stop-signal",
        "MacAddress": "--mac-address",
    },
    Fields.flag: {"Tty": "--tty", "OpenStdin": "--interactive"},
}
HOST_CONFIG: Table = {
    Fields.text: {
        "CpusetCpus": "--cpuset-cpus",
        "IpcMode": "--ipc",
        "PidMode": "--pid",
        "UTSMode": "--uts",
        "UsernsMode": "--userns",
        "CgroupnsMode": "--cgroupns",
        "CgroupParent": "--cgroup-parent",
        "Runtime": "--runtime",
    },
    Fields.number: {"Memory": "--memory", "ShmSize": "--shm-size"},
    Fields.flag: {
        "AutoRemove": "--rm",
        "Privileged": "--privileged",
        "ReadonlyRootfs": "--read-only",
        "PublishAllPorts": "--publish-all",
    },
    Fields.texts: {
        "Binds": "--volume",
        "VolumesFrom": "--volumes-from",
        "CapAdd": "--cap-add",
        "CapDrop": "--cap-drop",
        "SecurityOpt": "--security-opt",
        "GroupAdd": "--group-add",
        "ExtraHosts": "--add-host",
        "Dns": "--dns",
        "DnsOptions": "--dns-option",
        "DnsSearch": "--dns-search",
    },
}
# These only describe, are the client's own business, or hold anyway, as cli/flags.py explains for their flags.
ACCEPTED = ("AttachStdin", "AttachStdout", "AttachStderr", "ArgsEscaped", "OnBuild", "Shell")
# Clients send these too, and Docker reads them only from the query and from HostConfig.
MISPLACED = ("Name", "Runtime")
ACCEPTED_OF_HOST = ("ContainerIDFile", "ConsoleSize", "Init", "CpuShares", "MemorySwap", "MemoryReservation")
# These are accepted with the one value that stands for no choice.
UNCHOSEN = {"MemorySwappiness": -1, "CpuQuota": -1, "Isolation": "default", "VolumeDriver": "local"}
USUAL_CPU_PERIOD = 100_000


def _csv(fields: Sequence[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(fields)
    return text.getvalue()


def _plain(fields: Fields, table: Table) -> Iterator[str]:
    for read, flags in table.items():
        for key, flag in flags.items():
            value = read(fields, key)
            for each in value if isinstance(value, list) else filter(None, [value]):
                yield flag if each is True else f"{flag}={each}"


def _mount(mount: Fields, creatable: list[str]) -> str:
    bind, volume, tmpfs = (mount.part(f"{kind}Options") for kind in ("Bind", "Volume", "Tmpfs"))
    given = {
        "type": mount.text("Type"),
        "source": mount.text("Source"),
        "target": mount.text("Target"),
        "readonly": mount.flag("ReadOnly"),
        "bind-propagation": bind.text("Propagation"),
        "volume-nocopy": volume.flag("NoCopy"),
        "tmpfs-size": tmpfs.number("SizeBytes"),
        "tmpfs-mode": tmpfs.number("Mode") and f"{tmpfs.number('Mode'):o}",
    }
    if bind.flag("CreateMountpoint"):
        creatable.append(clean_path(mount.text("Source")))
    # A read-only mount is so all the way down.
    bind.finish("ReadOnlyForceRecursive")
    if mount.text("Source"):
        volume.text_table("Labels")
    volume.finish()
    tmpfs.finish()
    mount.finish("Consistency")
    return "--mount=" + _csv([f"{key}={value}" for key, value in given.items() if value])


def _mounts(config: Fields, host: Fields, creatable: list[str]) -> Iterator[str]:
    mounts = host.parts("Mounts")
    tmpfs = host.text_table("Tmpfs")
    yield from (_mount(mount, creatable) for mount in mounts)
    yield from (f"--tmpfs={target}:{options}" for target, options in tmpfs.items())
    taken = [*tmpfs, *(mount.text("Target") for mount in mounts)]
    # A bind is SOURCE:TARGET[:OPTIONS], or only TARGET.
    taken += [text.split(":")[1] if ":" in text else text for text in host.texts("Binds")]
    for target in config.table("Volumes"):
        if clean_path(target) not in map(clean_path, taken):
            yield "--mount=" + _csv(["type=volume", f"target={target}"])


def _device_request(request: Fields) -> Iterator[str]:
    driver = request.text("Driver")
    names = request.texts("DeviceIDs")
    count = request.number("Count")
    name = request.path("Capabilities")
    # Any one of the lists will do.
    choices = checked(request.raw("Capabilities"), list, name)
    capabilities = [checked(each, str, name) for choice in choices[:1] for each in checked(choice, list, name)]
    request.finish()
    if driver == "cdi":
        yield from (f"--device={each}" for each in names)
        return
    fields = [f"device={','.join(names)}" if names else f"count={count}"]
    if driver:
        fields.append(f"driver={driver}")
    if capabilities:
        fields.append(f"capabilities={','.join(capabilities)}")
    yield f"--gpus={_csv(fields)}"


def _devices(host: Fields) -> Iterator[str]:
    for request in host.parts("DeviceRequests"):
        yield from _device_request(request)
    for device in host.parts("Devices"):
        parts = map(device.text, ("PathOnHost", "PathInContainer", "CgroupPermissions"))
        yield f"--device={':'.join(filter(None, parts))}"
        device.finish()


def _limits(host: Fields) -> Iterator[str]:
    period = host.number("CpuPeriod") or USUAL_CPU_PERIOD
    if (cpus := host.number("NanoCpus") / 1e9 or host.number("CpuQuota") / period) > 0:
        yield f"--cpus={cpus:.9f}"
    if host.number("PidsLimit"):
        yield f"--pids-limit={host.number('PidsLimit')}"
    for limit in host.parts("Ulimits"):
        yield f"--ulimit={limit.text('Name')}={limit.number('Soft')}:{limit.number('Hard')}"
        limit.finish()


def _life(config: Fields, host: Fields) -> Iterator[str]:
    if config.raw("StopTimeout") is not None:
        yield f"--stop-timeout={config.number('StopTimeout')}"
    # The policy has no flag, so here it is only checked.
    restarts.asked(host)
    log = host.part("LogConfig")
    yield f"--log-driver={log.text('Type') or 'json-file'}"
    yield from (f"--log-opt={key}={value}" for key, value in log.text_table("Config").items())
    log.finish()


def _ports(config: Fields, host: Fields) -> Iterator[str]:
    yield from (f"--expose={port}" for port in config.table("ExposedPorts"))
    for port, bindings in host.table("PortBindings").items():
        for each in checked(bindings, list, host.path("PortBindings")):
            binding = Fields(each, host.path("PortBindings"))
            address = binding.text("HostIp")
            outside = binding.text("HostPort")
            binding.finish()
            address = f"[{address}]" if ":" in address else address
            yield f"--publish={address}:{'' if outside == '0' else outside}:{port}"


def _endpoint(network: str, given: Fields) -> str:
    endpoint = networks.endpoint(network, given)
    fields = [("name", network), *(("alias", alias) for alias in endpoint.aliases), ("ip", endpoint.address)]
    if any("," in value for _, value in fields):
        raise BadRequest(f"{given.name} has a name with a comma in it")
    return "--network=" + ",".join(f"{key}={value}" for key, value in fields if value)


def _networks(config: Fields, host: Fields) -> list[str]:
    networking = config.part("NetworkingConfig")
    endpoints = networking.table("EndpointsConfig")
    networking.finish()
    mode = host.text("NetworkMode") or "default"
    if config.flag("NetworkDisabled"):
        return ["--network=none"]
    if mode != "default" or not endpoints:
        endpoints = {mode: None} | endpoints
    return [_endpoint(name, Fields(each, networking.path("EndpointsConfig"))) for name, each in endpoints.items()]


def _health_check(config: Fields) -> HealthCheck:
    check = config.part("Healthcheck")
    numbers = {name: check.number(name) for name in settings.CHECK_NUMBERS}
    test = check.texts("Test")
    check.finish()
    for name, number in numbers.items():
        if number < 0 or (name != "Retries" and 0 < number < settings.SECOND // 1000):
            raise BadRequest(f"{name} in Healthcheck cannot be negative, or less than 1ms")
    if test[:1] not in ([], ["NONE"], ["CMD"], ["CMD-SHELL"]):
        raise BadRequest(f"Healthcheck.Test starts with {test[0][:40]}", "start it with CMD, CMD-SHELL or NONE")
    return settings.health_check(numbers | {"Test": test})


def _command(config: Fields) -> list[str]:
    """Returns the last of the flags, the image, and what follows that."""
    image = config.text("Image")
    command = config.texts("Cmd")
    entrypoint = config.texts("Entrypoint")
    if not image:
        raise BadRequest("the config has no Image")
    if config.raw("Entrypoint") is None:
        return ["--", image, *command]
    if not entrypoint and not command:
        # An empty list clears only the image's entrypoint, and a list of one empty word its command too.
        found, handles = User(quiet=True).image(RunRequest(image, pull="never"))
        protocol.close_all(handles)
        command = [*found.command]
    return [f"--entrypoint={''.join(entrypoint[:1])}", "--", image, *entrypoint[1:], *command]


def wanted(body: object, flags: Sequence[str], read: Reader) -> run.ContainerSpec:
    """`flags` are those that the query stands for."""
    config = Fields(body)
    host = config.part("HostConfig")
    creatable: list[str] = []
    words = [*flags, "--pull=never", *_plain(config, CONFIG), *_plain(host, HOST_CONFIG)]
    # A name alone would pass on the server's own variable.
    words += [f"--env={text}" for text in config.texts("Env") if "=" in text]
    words += [*_mounts(config, host, creatable), *_devices(host), *_limits(host), *_life(config, host)]
    words += [*_ports(config, host), *_networks(config, host), *_command(config)]
    labels = config.text_table("Labels")
    check = _health_check(config)
    stdin_once = config.flag("StdinOnce")
    config.finish(*ACCEPTED, *MISPLACED)
    host.finish(*ACCEPTED_OF_HOST, *(key for key, value in UNCHOSEN.items() if host.given.get(key) == value))
    spec = read(words)
    metadata = replace(spec.request.metadata, labels=labels, health_check=check)
    process = replace(spec.process, stdin_once=stdin_once, creatable=(*spec.process.creatable, *creatable))
    process = replace(process, asked=json.dumps(body, separators=(",", ":")))
    return replace(spec, request=replace(spec.request, metadata=metadata, only_creates=True), process=process)


def _label_volumes(config: Fields) -> None:
    """As in Docker, only a volume that is new gets a mount's labels."""
    for mount in config.part("HostConfig").parts("Mounts"):
        if mount.text("Type") == "volume" and (labels := mount.part("VolumeOptions").text_table("Labels")):
            volumes.create(volumes.own_store(), mount.text("Source"), labels)


def _create(request: Request, read: Reader) -> str:
    name = request.text("name").removeprefix("/")
    body = request.json()
    spec = wanted(body, [f"--name={name}", f"--platform={request.text('platform')}"], read)
    sources.check(spec.request.mounts, spec.process.creatable)
    _label_volumes(Fields(body))
    try:
        with node.as_task() as keeper:
            container = run.create(spec, keeper)
    except NoImage:
        # Clients pull only after these words.
        raise NotFound(f"No such image: {spec.request.image}") from None
    if policy := restarts.asked(Fields(body).part("HostConfig")):
        restarts.watch(container, policy, containers.start_again)
    unset = {text for text in Fields(body).texts("Env") if "=" not in text} - spec.process.env.keys()
    if unset:
        unset.intersection_update(node.find(container)[0].plan.image.env)
    for variable in unset:
        tell(f"warning: Env can't unset the image's {variable}; write {variable}= to empty it")
    return container


def routes(read: Reader) -> Routes:
    route = Routes()

    @route("POST", "/containers/create")
    def create(request: Request) -> Answer:
        with answers.refusing(BadRequest), collected() as lines:
            container = _create(request, read)
        warnings = [line.removeprefix("warning: ") for line in lines if line.startswith("warning: ")]
        return Response(201, {"Id": container, "Warnings": warnings})

    return route
