"""Brands, lost GPUs and broken CDI specs."""

import json

import pytest

from slurm_docker.common.errors import SdockerError
from slurm_docker.common.frozen import replace
from slurm_docker.devices import cdi, inventory, nvml, published
from slurm_docker.plan import gpus, libraries, requirements
from slurm_docker.slurm import conf, gres
from slurm_docker.wire.driver import Inventory
from slurm_docker.wire.run import TaskView
from slurm_docker.wire.values import Gpu

CUDA_13 = "cuda>=13.0 brand=unknown,driver>=570,driver<571 brand=tesla,driver>=570,driver<571"


def node_without(lost):
    return [
        Gpu(f"GPU-{index}a", f"0000:{index}0:00.0", minor, slurm_index=index, is_lost=index == lost)
        for index, minor in enumerate([2, 0, 3, 1])
    ]


def select(node, usable, visible, job=None):
    variables = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    task = TaskView(usable_devices=tuple(node[i].device for i in usable), filtered=job is None, variables=variables)
    return [gpu.slurm_index for gpu in gpus.of_task(task, "batch", lambda: node, lambda: job).gpus]


def test_only_the_compat_directory_itself_counts():
    paths = [f"{libraries.COMPATIBILITY}/lib.real/libcuda.so.580.1"]
    assert libraries.compatibility(paths, "570.86.15", lambda _: ()) == []


@pytest.mark.parametrize(
    ("text", "brands", "is_met"),
    [
        (CUDA_13, ["tesla"], True),
        (CUDA_13, [""], True),
        (CUDA_13, ["geforce"], False),
        (CUDA_13, ["tesla", "geforce"], False),
        ("brand=GeForce", ["geforce"], True),
        ("brand!=geforce", ["geforce"], False),
        ("brand!=geforce", ["tesla"], True),
        ("arch>=8.6", ["tesla"], True),
        ("arch>=8.9", ["tesla"], False),
    ],
)
def test_each_gpu_must_meet_the_requirements(text, brands, is_met):
    cards = [Gpu("GPU-a", "", 0, brand=brand, arch="8.6") for brand in brands]
    arguments = {"NVIDIA_REQUIRE_X": text}, "image", "570.86.15", "12.8", cards
    if is_met:
        assert requirements.check(*arguments) == ()
    else:
        with pytest.raises(SdockerError, match=f"brand={brands[-1]}"):
            requirements.check(*arguments)


def test_brands_have_nvmls_numbers():
    for number, name in enumerate(nvml.BRANDS.split()):
        constants = [each for each in dir(nvml.pynvml) if each.startswith("NVML_BRAND_")]
        spelled = [each.replace("_", "").lower() for each in constants if getattr(nvml.pynvml, each) == number]
        assert any(each.endswith(name) for each in spelled), name


@pytest.mark.parametrize("lost", range(4))
@pytest.mark.parametrize("job", [(0,), (3,), (1, 2), (0, 2, 3)])
def test_a_job_gets_its_own_gpus_or_hears_of_the_lost_one(lost, job):
    node = node_without(lost)
    counted = ",".join(map(str, range(len(job))))
    ways = [(job, counted), (job, None), (range(4), ",".join(map(str, job)), job), (range(4), None, job)]
    for way in ways:
        if lost in job:
            with pytest.raises(SdockerError, match=f"{node[lost].pci}.*GPU-{lost}a.* is lost"):
                select(node, *way)
        else:
            assert select(node, *way) == list(job)


@pytest.mark.parametrize("visible", ["0", None])
def test_a_lost_gpu_that_slurm_does_not_manage_is_open_to_all_and_harms_none(visible):
    lost, *others = node_without(0)
    assert select([replace(lost, slurm_index=None), *others], [0, 2], visible) == [2]


@pytest.mark.parametrize(
    ("count", "indices"), [("gpu:4", {2: 0, 0: 1, 3: 2, 1: 3}), ("gpu:a:1,gpu:b:2", {2: 0, 3: 1, 1: 2})]
)
def test_a_lost_gpu_keeps_its_index_while_slurm_counts_it(monkeypatch, count, indices):
    files = {"gres.conf": [[("autodetect", "nvml")]], "slurm.conf": [[("nodename", "n1"), ("gres", count)]]}
    monkeypatch.setattr(conf, "read", files.get)
    monkeypatch.setattr(conf, "node_name", lambda: "n1")
    assert {gpu.minor: gpu.slurm_index for gpu in gres.numbered(node_without(1))} == indices


@pytest.mark.parametrize(("lost", "seconds", "holds"), [(0, 30, True), (0, -1, False), (None, -1, True)])
def test_a_lost_gpu_is_asked_for_again(monkeypatch, tmp_path, lost, seconds, holds):
    found = Inventory(gpus=tuple(node_without(lost)))
    monkeypatch.setattr(inventory, "query", lambda _: found)
    monkeypatch.setattr(published, "LOST_SECONDS", seconds)
    monkeypatch.setattr(published, "INVENTORY", tmp_path / "gpus.json")
    published.INVENTORY.write_bytes(published.describe(1))
    assert published.current() == (found if holds else None)


@pytest.mark.parametrize("text", ["{", "", "[1]", "kind: a.b/c", "{kind: a.b/c, devices: [1]}", "\0"])
def test_a_broken_spec_hides_no_other(tmp_path, text):
    (tmp_path / "broken.yaml").write_text(text)
    (tmp_path / "good.json").write_text(json.dumps({"kind": "a.b/c", "devices": [{"name": "one"}]}))
    specs = cdi.Specs([str(tmp_path)])
    assert [device.name for device, _ in specs.of_kind("a.b/c")] == ["a.b/c=one"]
    with pytest.raises(cdi.Unusable, match=r"names GPU-a; .*broken\.yaml"):
        specs.of_gpus([Gpu("GPU-a", "", 0)])
