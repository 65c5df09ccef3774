"""Which GPUs a container gets: those that a native CUDA program in the task would get."""

from collections.abc import Callable, Iterable, Sequence

from ..common.errors import SdockerError
from ..wire.run import GpuChoice, TaskView
from ..wire.values import Gpu, Selection


def split_names(value: str) -> tuple[str, ...]:
    """Returns the entries of a visibility variable. As in CUDA, a negative one ends the list."""
    names: list[str] = []
    for name in (part.strip() for part in value.split(",")):
        if name.startswith("-") or name.lower() in ("", "none", "void", "nodevfiles"):
            break
        names.append(name)
    return tuple(dict.fromkeys(names))


def _by_uuid(name: str, gpus: Sequence[Gpu]) -> Gpu | None:
    matches = [gpu for gpu in gpus if len(name) > len("GPU-") and gpu.uuid.lower().startswith(name.lower())]
    return matches[0] if len(matches) == 1 else None


def _find(name: str, numbered: dict[str, Gpu]) -> Gpu | None:
    return numbered.get(name) or _by_uuid(name, list(numbered.values()))


def _describe(gpus: Sequence[Gpu]) -> str:
    return ", ".join(f"{position} ({gpu.uuid})" for position, gpu in enumerate(gpus)) or "none"


def _has_mig(gpus: Sequence[Gpu]) -> bool:
    return any(gpu.caps for gpu in gpus)


def _variable(task: TaskView) -> str:
    """Returns the name of the variable that selects the task's GPUs.

    Slurm sets ROCm's on NVIDIA's nodes too, unless gres.conf says otherwise.
    """
    is_amd = any(path.startswith("/dev/dri/") for path in task.usable_devices)
    return "ROCR_VISIBLE_DEVICES" if is_amd and "ROCR_VISIBLE_DEVICES" in task.variables else "CUDA_VISIBLE_DEVICES"


def can_open(task: TaskView, gpu: Gpu) -> bool:
    return {*gpu.files} <= {*task.usable_devices}


def _visible(task: TaskView, step: str) -> tuple[str, ...] | None:
    """Returns the names that select the task's GPUs, or None if nothing does."""
    variables = task.variables
    if _variable(task) in variables:
        return split_names(variables[_variable(task)])
    # Only without a filter is this list right for each task. It is absent after --gres=none.
    if not task.filtered and step.isdigit() and variables.get("SLURM_STEP_ID") == step:
        return split_names(variables.get("SLURM_STEP_GPUS", ""))
    return None


def indices_by_variables(task: TaskView, job: int, step: str) -> tuple[int, ...]:
    """Returns the indices that Slurm has given this step, if its variables tell them and the task wants no others."""
    variables = task.variables
    if step.isdigit():
        listed = variables.get("SLURM_STEP_GPUS", "") if variables.get("SLURM_STEP_ID") == step else ""
    else:
        # This one is for the first node alone, and steps on others inherit it.
        listed = variables.get("SLURM_JOB_GPUS", "") if step in ("batch", "interactive") else ""
    given = split_names(listed)
    is_this_jobs = variables.get("SLURM_JOB_ID") == str(job)
    if is_this_jobs and all(map(str.isdecimal, given)) and {*(_visible(task, step) or ())} <= {*given}:
        return tuple(map(int, given))
    return ()


def _usable_and_allowed(
    task: TaskView, node: Sequence[Gpu], bound: Sequence[int] | None
) -> tuple[dict[str, Gpu], list[Gpu]]:
    """Returns the GPUs that the task can open, by CUDA's numbers, and those within the job's `bound` indices."""
    if bound is not None and _has_mig(node):
        # CUDA has no positions for MIG instances, so here the indices mean what they do to Slurm.
        node = sorted(node, key=lambda gpu: (gpu.slurm_index is None, gpu.slurm_index or 0))
    opened = [gpu for gpu in node if can_open(task, gpu)]
    if bound is None:
        # Under a filter the numbers only count the task's GPUs. A lost one may be open just because Slurm
        # no longer manages it, so it takes no number.
        opened = [gpu for gpu in opened if not gpu.is_lost]
    usable = {str(index): gpu for index, gpu in enumerate(opened)}
    return usable, [gpu for index, gpu in enumerate(node) if bound is None or index in bound]


def _default_names(node: Sequence[Gpu], usable: dict[str, Gpu], allowed: Sequence[Gpu]) -> tuple[str, ...]:
    # A filter lets through the GPUs that Slurm doesn't manage, such as a display's.
    numbered = any(gpu.slurm_index is not None for gpu in node)
    managed = [gpu for gpu in allowed if gpu.slurm_index is not None or not numbered]
    return tuple(name for name, gpu in usable.items() if gpu in managed)


def _look_up(
    names: Sequence[str], node: Sequence[Gpu], usable: dict[str, Gpu], allowed: Sequence[Gpu]
) -> dict[str, Gpu]:
    # On a node with MIG, Slurm gives a task that is bound to a whole card that card's own index.
    by_index = {str(gpu.slurm_index): gpu for gpu in usable.values()} if _has_mig(node) else {}
    known = by_index | usable
    return {name: gpu for name in names if (gpu := known.get(name) or _find(name, usable)) and gpu in allowed}


def _check_found(variable: str, names: Sequence[str], found: dict[str, Gpu]) -> tuple[str, ...]:
    """Returns a warning if some of the names are not the task's, and raises if none is."""
    strangers = ",".join(name for name in names if name not in found)
    if not strangers:
        return ()
    if found:
        return (f"{variable} names {strangers}, which this task doesn't have",)
    hint = "leave the variable as Slurm set it, or unset it to get all of the task's GPUs"
    if strangers.startswith("MIG-"):
        hint = "if Slurm set it, tell the admins: slurmd must be restarted after a change of MIG layout"
    raise SdockerError(f"{variable}={strangers} names no GPU of this task", hint)


def describe_lost(gpu: Gpu) -> str:
    return f"the GPU at {gpu.pci} ({gpu.device}, {gpu.uuid}) is lost: NVIDIA's driver can't reach it"


def _refuse_lost(gpus: Iterable[Gpu]) -> None:
    for gpu in gpus:
        if gpu.is_lost:
            hint = "Slurm gave it to this job; tell the admins, and submit again with --exclude for this node"
            raise SdockerError(describe_lost(gpu), hint)


def _chosen_by_hip(task: TaskView, gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    """On AMD's GPUs, HIP_VISIBLE_DEVICES chooses among those that ROCr has left."""
    if not gpus or gpus[0].vendor != "amd" or "HIP_VISIBLE_DEVICES" not in task.variables:
        return gpus
    left = {str(position): gpu for position, gpu in enumerate(gpus)}
    return tuple(gpu for name in split_names(task.variables["HIP_VISIBLE_DEVICES"]) if (gpu := _find(name, left)))


def of_task(
    task: TaskView, step: str, inventory: Callable[[], Sequence[Gpu]], job_indices: Callable[[], Sequence[int]]
) -> Selection:
    """Selects the task's GPUs.

    The facts are functions, so that a task without GPUs needs neither NVML nor the controller.
    """
    names = _visible(task, step)
    if not task.usable_devices or names == ():
        return Selection()
    # Without a filter, Slurm's indices reach CUDA as they are, so they are positions in PCI order.
    bound = None if task.filtered else job_indices()
    if bound is not None and not bound:
        return Selection()
    node = inventory()
    usable, allowed = _usable_and_allowed(task, node, bound)
    own = [gpu for gpu in allowed if can_open(task, gpu)]
    if names is None:
        _refuse_lost(gpu for gpu in own if gpu.slurm_index is not None)
        names = _default_names(node, usable, allowed)
    found = _look_up(names, node, usable, allowed)
    # A name that fits no GPU may be that of a lost one.
    _refuse_lost(found.values() if len(found) == len(names) else own)
    warnings = _check_found(_variable(task), names, found)
    gpus = _chosen_by_hip(task, tuple(dict.fromkeys(found.values())))
    native = {gpu: name for name, gpu in usable.items()}
    return Selection(gpus, tuple(native[gpu] for gpu in gpus), warnings)


def _resolve(names: Sequence[str], selection: Selection) -> dict[str, Gpu]:
    """Finds the GPUs with these names.

    People pass CUDA's numbers, positions and Slurm's indices. The first numbering that fits them all is meant.
    """
    numberings = [
        dict(zip(selection.native_names, selection.gpus, strict=True)),
        {str(position): gpu for position, gpu in enumerate(selection.gpus)},
        {str(gpu.slurm_index): gpu for gpu in selection.gpus if gpu.slurm_index is not None},
    ]
    readings = [{name: gpu for name in names if (gpu := _find(name, numbering))} for numbering in numberings]
    return max(readings, key=len)


def _named(selection: Selection, choice: GpuChoice, names: Sequence[str]) -> tuple[tuple[Gpu, ...], tuple[str, ...]]:
    """Returns the GPUs that have these names, and the warnings so far with any about the names."""
    found = _resolve(names, selection)
    warnings = selection.warnings
    if strangers := ",".join(name for name in names if name not in found):
        if choice.strict or (selection.gpus and not found):
            raise SdockerError(
                f"{choice.source} names {strangers}, but this task's GPUs are: {_describe(selection.gpus)}",
                "numbers count within the allocation; without this option you get all of its GPUs",
            )
        warnings += (f"{choice.source} names {strangers}, which this task doesn't have",)
    return tuple(dict.fromkeys(found.values())), warnings


def narrow(selection: Selection, choice: GpuChoice) -> Selection:
    gpus = selection.gpus
    warnings = selection.warnings
    if choice.names is not None:
        gpus, warnings = _named(selection, choice, choice.names)
    elif choice.count is not None:
        if not 0 <= choice.count <= len(gpus):
            raise SdockerError(
                f"{choice.source} asks for more than this task's {len(gpus)} GPU{'' if len(gpus) == 1 else 's'}",
                f"ask Slurm for them: srun --gres=gpu:{choice.count} ...",
            )
        gpus = gpus[: choice.count]
    elif not gpus and choice.strict:
        warnings += (f"{choice.source} gives no GPU, as this task has none; ask Slurm with --gres=gpu:N",)
    native = dict(zip(selection.gpus, selection.native_names, strict=True))
    return Selection(gpus, tuple(native[gpu] for gpu in gpus), warnings)


def indices_inside(gpus: Sequence[Gpu], present: Sequence[Gpu] = ()) -> str:
    """Returns CUDA_VISIBLE_DEVICES for these GPUs, in a container that can open only them or those `present`."""
    if _has_mig((*gpus, *present)):
        # CUDA has no index for a MIG instance.
        return ",".join(gpu.uuid for gpu in gpus)
    listed = sorted(present or gpus, key=lambda gpu: (gpu.minor, "") if gpu.vendor == "amd" else (0, gpu.pci))
    return ",".join(str(listed.index(gpu)) for gpu in gpus)


def variables(route: str, visible: str) -> dict[str, str]:
    if route == "amd":
        # These two choose again, among those that the first has left.
        all_of_them = ",".join(map(str, range(len(split_names(visible)))))
        return {
            "ROCR_VISIBLE_DEVICES": visible,
            "HIP_VISIBLE_DEVICES": all_of_them,
            "CUDA_VISIBLE_DEVICES": all_of_them,
        }
    return {} if route == "none" else {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
