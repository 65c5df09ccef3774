"""Turns a Kubeflow MPIJob into an sbatch script that calls `sdocker launch`."""

import csv
import io
import math
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..common.errors import SdockerError
from ..plan import references
from .manifest import MAX_BYTES, Table, documents

VERSIONS = ("kubeflow.org/v1alpha2", "kubeflow.org/v1", "kubeflow.org/v2beta1")
HARMLESS_POLICY = "cleanPodPolicy|backoffLimit|ttlSecondsAfterFinished|schedulingPolicy|managedBy"
HARMLESS_SPEC = (
    f"{HARMLESS_POLICY}|sshAuthMountPath|launcherCreationPolicy|mainContainer|mpiImplementation|mpiDistribution"
)
HARMLESS_POD = (
    "nodeSelector|nodeName|affinity|tolerations|topologySpreadConstraints|schedulerName|priority(ClassName)?|runtimeClassName"
    "|imagePullSecrets|serviceAccount(Name)?|automountServiceAccountToken|enableServiceLinks|securityContext"
    "|restartPolicy|terminationGracePeriodSeconds|host(Network|IPC|PID)|shareProcessNamespace|dnsPolicy"
)
HARMLESS_CONTAINER = "ports|(readiness|liveness|startup)Probe|securityContext|tty|stdin|terminationMessage(Path|Policy)"
HARMLESS_RESOURCES = "ephemeral-storage|hugepages-.+|rdma/.+|vpc.amazonaws.com/efa"
# Linux passes no longer word to a program.
MAX_EXPANDED = 128 * 1024
# With these in the command, the number of nodes decides the number of ranks, so workers can't share one.
PER_NODE = re.compile(r"(?<!\S)(--?n?pernode|-N|-ppn|-perhost)\b|ppr:\d+:node|/etc/mpi/")


@dataclass(frozen=True)
class Pod:
    replicas: int
    flags: list[str]
    image: str
    command: list[str]
    arguments: list[str]
    cpus: int
    memory: int
    gpus: int


@dataclass(frozen=True)
class Job:
    name: str
    # With a node for each worker.
    script: str
    # With workers sharing nodes; None if that would change the number of ranks.
    packed: str | None
    ignored: list[str]


def _expand(text: str, env: dict[str, str]) -> str:
    """Replaces each $(NAME) as Kubernetes does, and $$ by $."""
    room = MAX_EXPANDED - len(text)

    def value(match: re.Match[str]) -> str:
        nonlocal room
        found = env.get(match[1], match[0]) if match[1] is not None else "$"
        if (room := room - len(found)) < 0:
            raise SdockerError(f"{text[:80]!r} expands to more than 128 KiB", "put such data in a file")
        return found

    return re.sub(r"\$\$|\$\(([^)]*)\)", value, text)


def _within_limit(texts: Iterable[str], where: str) -> Iterator[str]:
    size = 0
    for text in texts:
        if (size := size + len(text)) > MAX_BYTES:
            raise SdockerError(f"{where} expands to more than 1 MiB in all", "put such data in a file")
        yield text


def _resources(table: Table) -> tuple[int, int, int]:
    limits = table.table("limits")
    requests = table.table("requests")
    amounts = [[side.quantity(key) for side in (limits, requests)] for key in ("cpu", "memory", "nvidia.com/gpu")]
    for each in (limits, requests):
        each.finish(HARMLESS_RESOURCES)
    table.finish()
    cpus, memory, gpus = (math.ceil(limit or request) for limit, request in amounts)
    return cpus, memory, gpus


def _mount_option(fields: list[str]) -> list[str]:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return ["--mount", line.getvalue()]


def _bind_flags(host_path: Table, below: str, target: str, read_only: bool) -> list[str]:
    source = posixpath.join(host_path.text("path", None), below).removesuffix("/") or "/"
    if host_path.text("type") == "DirectoryOrCreate" and ":" not in source + target:
        return ["-v", f"{source}:{target}:ro" if read_only else f"{source}:{target}"]
    fields = ["type=bind", f"source={source}", f"target={target}"]
    return _mount_option([*fields, "readonly"] if read_only else fields)


def _mount_flags(mount: Table, volumes: dict[str, Table]) -> list[str]:
    name = mount.text("name", None)
    target = mount.text("mountPath", None)
    below = mount.text("subPath")
    read_only = mount.flag("readOnly")
    mount.finish()
    if name not in volumes:
        raise SdockerError(f"{mount.where('name')}: no volume is called {name}", "add it to the pod's volumes")
    volume = Table(volumes[name].rest, volumes[name].path, mount.ignored)
    if "hostPath" in volume.rest:
        return _bind_flags(volume.table("hostPath"), below, target, read_only)
    if volume.rest and "emptyDir" not in volume.rest:
        raise SdockerError(
            f"{volume.where(min(volume.rest))} is not supported",
            "put the data on the cluster's storage, and use a hostPath",
        )
    if posixpath.normpath(target) == "/dev/shm":
        return []  # The ranks have the job's.
    kind = "tmpfs" if volume.table("emptyDir").text("medium") == "Memory" else "volume"
    return _mount_option([f"type={kind}", f"target={target}"])


def _environment(container: Table) -> dict[str, str]:
    env: dict[str, str] = {}

    def values() -> Iterator[str]:
        for entry in container.tables("env"):
            name = entry.text("name", None)
            value = entry.text("value")
            entry.finish()
            env[name] = _expand(value, env)
            yield env[name]

    list(_within_limit(values(), container.where("env")))
    return env


def _run_flags(container: Table, env: dict[str, str], volumes: dict[str, Table]) -> list[str]:
    flags = ["--no-mount-cwd", *(word for name, value in env.items() for word in ("-e", f"{name}={value}"))]
    for mount in container.tables("volumeMounts"):
        flags += _mount_flags(mount, volumes)
    if workdir := container.text("workingDir"):
        flags += ["-w", workdir]
    if (pull := container.text("imagePullPolicy")) in ("Always", "Never"):
        flags += ["--pull", pull.lower()]
    return flags


def _pod(replica: Table) -> Pod:
    replicas = replica.number("replicas", 1)
    template = replica.table("template")
    replica.finish("restartPolicy")
    spec = template.table("spec")
    template.finish("metadata")
    containers = [*spec.tables("containers")]
    volumes = {volume.text("name", None): volume for volume in spec.tables("volumes")}
    spec.finish(HARMLESS_POD)
    if len(containers) != 1:
        raise SdockerError(
            f"{spec.where('containers')} has {len(containers)} entries", "a pod here has exactly one container"
        )
    (container,) = containers
    container.text("name")
    image = container.text("image", None)
    references.parse(image)
    env = _environment(container)
    flags = _run_flags(container, env, volumes)
    command, arguments = (
        [*_within_limit((_expand(word, env) for word in container.words(key)), container.where(key))]
        for key in ("command", "args")
    )
    resources = _resources(container.table("resources"))
    container.finish(HARMLESS_CONTAINER)
    return Pod(replicas, flags, image, command, arguments, *resources)


def _check(launcher: Pod, worker: Pod, slots: int, ignored: list[str]) -> None:
    if launcher.replicas != 1 or worker.replicas < 1 or slots < 1:
        raise SdockerError(
            "an MPIJob needs one Launcher, at least one Worker, and at least one slot",
            "check replicas and slotsPerWorker",
        )
    if launcher.gpus:
        raise SdockerError("the Launcher asks for GPUs, which would make it a worker", "add a Worker replica instead")
    if launcher.cpus or launcher.memory:
        ignored.append("the Launcher's resources (it shares the first worker's)")
    idle = " ".join(worker.command + worker.arguments).strip()
    if not idle:
        return
    if re.search(r"[;&|\n]", idle) or not re.search(r"\b(sshd|sleep|tail)\b", idle):
        raise SdockerError(
            f"the Worker's command does more than wait: {idle[:200]}",
            "workers here only run what the launcher starts; move the rest into the image",
        )
    ignored.append("the Worker's command (no sshd is needed)")


def _launch_command(name: str, launcher: Pod, worker: Pod, slots: int) -> str:
    workers = f"{name.replace('.', '-')}-worker"
    entrypoint = ["--entrypoint", launcher.command[0]] if launcher.command else []
    lines = [
        ["exec", "sdocker", "launch", "--workers", workers, "--slots", str(slots), "--gpus", "0"],
        ["--worker-run", shlex.join([*worker.flags, "-e", "K_MPI_JOB_ROLE=worker", worker.image])],
        [*launcher.flags, "-e", "K_MPI_JOB_ROLE=launcher", *entrypoint],
        [launcher.image, *launcher.command[1:], *launcher.arguments],
    ]
    return " \\\n  ".join(map(shlex.join, lines))


def _script(name: str, launcher: Pod, worker: Pod, slots: int, nodes: str, more: list[str]) -> str:
    cpus = worker.cpus or slots
    options = [f"--job-name={name}", f"--nodes={nodes}", f"--ntasks={worker.replicas}", f"--cpus-per-task={cpus}"]
    if worker.memory:
        options.append(f"--mem-per-cpu={math.ceil(worker.memory / cpus / 2**20)}M")
    if worker.gpus:
        options.append(f"--gpus-per-task={worker.gpus}")
    header = "".join(f"#SBATCH {option}\n" for option in options + more)
    return f"#!/bin/sh\n{header}{_launch_command(name, launcher, worker, slots)}\n"


def _policy_options(spec: Table, policy: Table) -> list[str]:
    options = []
    if seconds := max(table.number("activeDeadlineSeconds", 0) for table in (spec, policy)):
        options.append(f"--time={math.ceil(seconds / 60)}")
    if policy.flag("suspend"):
        options.append("--hold")
    return options


def _job(document: Table) -> Job:
    if (version := document.text("apiVersion", None)) not in VERSIONS:
        raise SdockerError(f"apiVersion {version} is not supported", f"these are: {', '.join(VERSIONS)}")
    metadata = document.table("metadata")
    spec = document.table("spec")
    name = metadata.text("name", metadata.text("generateName").rstrip("-") or None)
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,62}", name):
        raise SdockerError(
            f"metadata.name: {name[:100]!r} is not a Kubernetes name", "use up to 63 lower-case letters, digits and -"
        )
    metadata.finish(".*")
    document.finish("status")
    replicas = spec.table("mpiReplicaSpecs")
    policy = spec.table("runPolicy")
    slots = spec.number("slotsPerWorker", 1)
    if {"Launcher", "Worker"} - {*replicas.rest}:
        raise SdockerError(
            "spec.mpiReplicaSpecs needs a Launcher and a Worker",
            "v1alpha1's flat layout, with spec.template, is not supported",
        )
    more = _policy_options(spec, policy)
    if spec.flag("runLauncherAsWorker"):
        raise SdockerError("spec.runLauncherAsWorker is not supported", "add a Worker replica instead")
    launcher = _pod(replicas.table("Launcher"))
    worker = _pod(replicas.table("Worker"))
    replicas.finish()
    policy.finish(HARMLESS_POLICY)
    spec.finish(HARMLESS_SPEC)
    _check(launcher, worker, slots, document.ignored)
    # Not one script with a range and --spread-job: that pair crashed Slurm 24.11.5's controller.
    spread, packed = (_script(name, launcher, worker, slots, f"{least}{worker.replicas}", more) for least in ("", "1-"))
    per_node = PER_NODE.search(" ".join(launcher.command + launcher.arguments))
    return Job(name, spread, None if per_node else packed, document.ignored)


def convert(data: bytes) -> tuple[list[Job], list[str]]:
    """Returns the file's MPIJobs, and the kinds of its other documents."""
    jobs = []
    others = []
    for document in (Table(each, "", []) for each in documents(data)):
        if (kind := document.text("kind", None)) == "MPIJob":
            jobs.append(_job(document))
        else:
            others.append(kind)
    if not jobs:
        instead = f" but {', '.join(others)}" if others else ""
        raise SdockerError(f"it has no MPIJob{instead}", "it needs `kind: MPIJob`")
    return jobs, others
