import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_docker.cli import values
from slurm_docker.common.errors import SdockerError
from slurm_docker.plan import gpus
from slurm_docker.wire.run import GpuChoice, TaskView
from slurm_docker.wire.values import Gpu

NODE = [
    Gpu(f"GPU-{index}aaa", f"0000:{index}0:00.0", minor, slurm_index=index) for index, minor in enumerate([2, 0, 3, 1])
]


def unneeded():
    raise AssertionError("this fact should not have been needed")


def select(usable, variables, job=None, step="0", node=NODE):
    task = TaskView(usable_devices=tuple(node[i].device for i in usable), filtered=job is None, variables=variables)
    return gpus.of_task(task, step, lambda: node, unneeded if job is None else lambda: job)


def indices(selection):
    return [gpu.slurm_index for gpu in selection.gpus]


def test_under_a_filter_numbers_count_the_usable_gpus():
    assert indices(select([1, 3], {"CUDA_VISIBLE_DEVICES": "1,0", "SLURM_STEP_GPUS": "0"})) == [3, 1]


def test_without_a_filter_the_job_bounds_the_variable():
    selection = select(range(4), {"CUDA_VISIBLE_DEVICES": "0,2"}, job=(2, 3))
    assert indices(selection) == [2] and "0" in selection.warnings[0]


def test_a_missing_variable():
    assert indices(select(range(4), {}, job=(2, 3), step="batch")) == [2, 3]
    assert indices(select(range(4), {"SLURM_STEP_ID": "0", "SLURM_STEP_GPUS": "3"}, job=(2, 3))) == [3]
    assert indices(select(range(4), {"SLURM_STEP_ID": "0"}, job=(2, 3))) == []


def test_a_gpu_that_slurm_does_not_manage_is_not_allocated():
    node = [Gpu("GPU-display", "0000:01:00.0", 9), *NODE]
    assert select([0], {}, node=node).gpus == ()


def test_a_task_without_gpus_needs_no_nvml():
    assert gpus.of_task(TaskView(filtered=True), "0", unneeded, unneeded).gpus == ()
    assert gpus.of_task(TaskView(usable_devices=("/dev/nvidia0",)), "batch", unneeded, lambda: ()).gpus == ()


@pytest.mark.parametrize(
    ("text", "wanted"), [("device=0", [2]), ("device=3", [3]), ("device=GPU-3a,0", [3, 2]), ("1", [2])]
)
def test_choices(text, wanted):
    assert indices(gpus.narrow(select([2, 3], {"CUDA_VISIBLE_DEVICES": "0,1"}), values.gpus(text)[0])) == wanted


NAMES = st.lists(st.sampled_from(["0", "1", "2", "3", "4", "-1", "", "GPU-", "GPU-0aaa", "GPU-3", "all"]), max_size=5)


@given(st.sets(st.integers(0, 3)), st.booleans(), st.none() | NAMES, NAMES, st.booleans())
def test_nothing_widens_the_allocation(own, filtered, visible, chosen, strict):
    variables = {} if visible is None else {"CUDA_VISIBLE_DEVICES": ",".join(visible)}
    with contextlib.suppress(SdockerError):
        selection = select(sorted(own), variables) if filtered else select(range(4), variables, job=tuple(own))
        narrowed = gpus.narrow(selection, GpuChoice("x", names=tuple(chosen), strict=strict))
        assert set(indices(narrowed)) <= set(indices(selection)) <= own
        inside = sorted(narrowed.gpus, key=lambda gpu: gpu.pci)
        assert tuple(inside[int(i)] for i in gpus.indices_inside(narrowed.gpus).split(",") if i) == narrowed.gpus


def test_without_a_filter_a_mig_nodes_numbers_are_slurms():
    instance = Gpu("MIG-a", "0000:90:00.0", 4, slurm_index=0, caps=("/dev/nvidia-caps/nvidia-cap9",))
    node = [Gpu("GPU-b", "0000:10:00.0", 0, slurm_index=1), instance]
    task = TaskView(usable_devices=(node[0].device, *instance.files), variables={"CUDA_VISIBLE_DEVICES": "0"})
    assert gpus.of_task(task, "0", lambda: node, lambda: (0,)).gpus == (instance,)


@pytest.mark.parametrize(("name", "hint"), [("3", "leave the variable"), ("MIG-gone", "slurmd must be restarted")])
def test_a_variable_that_names_none_of_the_tasks_gpus(name, hint):
    with pytest.raises(SdockerError, match="names no GPU of this task") as caught:
        select([0], {"CUDA_VISIBLE_DEVICES": name})
    assert hint in caught.value.hint


def test_hip_chooses_among_the_gpus_that_rocr_has_left():
    node = [Gpu(f"GPU-{index}a", str(index), 128 + index, slurm_index=index, vendor="amd") for index in range(3)]
    assert indices(select(range(3), {"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, node=node)) == [2]


def test_only_a_lenient_choice_may_name_a_stranger():
    selection = select([2, 3], {})
    lenient = gpus.narrow(selection, GpuChoice("x", names=("0", "9"), strict=False))
    assert indices(lenient) == [2] and "x names 9" in lenient.warnings[0]
    for choice in (GpuChoice("x", names=("0", "9")), GpuChoice("x", names=("9",), strict=False), GpuChoice("x", 3)):
        with pytest.raises(SdockerError):
            gpus.narrow(selection, choice)


@pytest.mark.parametrize(
    ("step", "variables", "expected"),
    [
        ("0", {"SLURM_STEP_ID": "0", "SLURM_STEP_GPUS": "1,3", "CUDA_VISIBLE_DEVICES": "3"}, (1, 3)),
        ("batch", {"SLURM_JOB_GPUS": "0,1", "CUDA_VISIBLE_DEVICES": "0,1"}, (0, 1)),
        # The job may have that one too.
        ("0", {"SLURM_STEP_ID": "0", "SLURM_STEP_GPUS": "1", "CUDA_VISIBLE_DEVICES": "2"}, ()),
        ("1", {"SLURM_STEP_ID": "0", "SLURM_STEP_GPUS": "1", "SLURM_JOB_GPUS": "1"}, ()),
        ("extern", {"SLURM_JOB_GPUS": "1"}, ()),
        ("batch", {"SLURM_JOB_ID": "6", "SLURM_JOB_GPUS": "1"}, ()),
    ],
)
def test_slurms_variables_stand_in_for_the_controller_only_if_they_are_this_steps(step, variables, expected):
    task = TaskView(variables={"SLURM_JOB_ID": "7"} | variables)
    assert gpus.indices_by_variables(task, 7, step) == expected
