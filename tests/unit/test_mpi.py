import contextlib
import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from slurm_docker.common.errors import SdockerError
from slurm_docker.mpi import launcher, manifest, mpijob, ranks

EXAMPLE = re.search(r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/mpi.md").read_text(), re.S)[1]
JOB = {"SLURM_JOB_NODELIST": "n[1-3]", "SLURM_TASKS_PER_NODE": "2(x2),1"}


def convert(text):
    return mpijob.convert(text.encode())[0][0]


def test_hostfiles_follow_uneven_layouts():
    assert launcher.files(launcher.hosts(JOB, 2, ""))["/etc/mpi/hostfile"] == "n1 slots=4\nn2 slots=4\nn3 slots=2\n"


def test_ssh_command_lines():
    hosts = launcher.hosts(JOB, 1, "w")
    assert launcher.parse_ssh(["-2", "-l", "me", "-oA=b", "w-1.job.svc", "-n", "ls", "-l"], hosts) == (
        hosts[1],
        "ls -l",
        False,
    )
    for words in ([], ["w-0"], ["-L", "1:a:2", "w-0", "x"], ["n9", "x"], ["--what", "w-0", "x"]):
        with pytest.raises(SdockerError):
            launcher.parse_ssh(words, hosts)


def test_ports_differ_for_nearby_jobs_and_steps():
    ports = [
        ranks.rendezvous({"SLURM_JOB_ID": str(job)}, "n1", str(step))["MASTER_PORT"]
        for job in range(60)
        for step in range(8)
    ]
    assert len(set(ports)) == len(ports)


def test_the_script():
    options = re.findall(r"#SBATCH --(.*)", convert(EXAMPLE).script)
    assert options == [
        "job-name=example",
        "nodes=2",
        "ntasks=2",
        "cpus-per-task=2",
        "mem-per-cpu=512M",
        "gpus-per-task=2",
    ]
    assert "--nodes=1-2\n" in convert(EXAMPLE).packed
    assert convert(EXAMPLE.replace("[mpirun]", "[mpirun, -npernode, 1]")).packed is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(encoding):
    saved = f"# mine\n---\n{EXAMPLE}\n---\n".replace("\n", "\r\n").encode(encoding)
    assert mpijob.convert(saved) == ([convert(EXAMPLE)], [])


@pytest.mark.parametrize(
    ("text", "amount"), [("500m", 0.5), ("2Gi", 2 << 30), ("1.5G", 1.5e9), ("129e6", 129e6), (".5", 0.5)]
)
def test_quantities(text, amount):
    assert manifest.Table({"a": text}, "", []).quantity("a") == amount


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0$")))
def test_arguments_stay_text(word):
    document = yaml.safe_load(EXAMPLE)
    document["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]["containers"][0]["args"] = [word]
    assert shlex.split(convert(yaml.safe_dump(document)).script.partition("\nexec ")[2])[-1] == word


def test_values_are_taken_as_typed_and_references_expand():
    text = EXAMPLE.replace(
        "args: [/work/app]", "args: [1.10, no, $(A), $$(A), $(B)]\n              env: [{name: A, value: 007}]"
    )
    assert shlex.split(convert(text).script)[-5:] == ["1.10", "no", "007", "$(A)", "$(B)"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("v2beta1", "v1alpha1", "v1alpha1"),
        ("name: example", 'name: "a\\n#SBATCH --x"', "metadata.name"),
        ("replicas: 2", "replica: 2", "did you mean replicas?"),
        ("1Gi", "1GB", "limits.memory"),
        ("nvidia.com/gpu", "amd.com/gpu", "amd.com/gpu"),
        ("hostPath: {path: /home/user1}", "persistentVolumeClaim: {claimName: a}", "persistentVolumeClaim"),
        ("command: [mpirun]", "env: [{name: A, valueFrom: {}}]", "valueFrom"),
        ("resources:", "command: [sh, -c, 'pip install x; sleep 9']\n              resources:", "more than wait"),
        ("  name", "\tname", "not valid YAML"),
    ],
)
def test_what_would_change_the_result_is_an_error(old, new, words):
    with pytest.raises(SdockerError) as caught:
        convert(EXAMPLE.replace(old, new, 1))
    assert words in f"{caught.value.message} {caught.value.hint}"


def test_what_has_no_meaning_is_a_warning():
    job = convert(EXAMPLE.replace("          volumes:", "          nodeSelector: {a: b}\n          volumes:"))
    assert (
        job.ignored == ["spec.mpiReplicaSpecs.Worker.template.spec.nodeSelector"]
        and job.script == convert(EXAMPLE).script
    )


@given(st.integers(0, len(EXAMPLE)), st.integers(0, 30), st.text(" \n-:[]{}&*!a1", max_size=4))
def test_a_damaged_file_never_crashes(start, size, filler):
    with contextlib.suppress(SdockerError):
        assert convert(EXAMPLE[:start] + filler + EXAMPLE[start + size :]).script.startswith("#!/bin/sh\n")


def test_the_run_policy_becomes_options():
    policy = "  runPolicy: {activeDeadlineSeconds: 61, suspend: true}\n"
    assert "#SBATCH --time=2\n#SBATCH --hold\n" in convert(EXAMPLE + policy).script


@pytest.mark.parametrize(("copies", "count", "limit"), [(10, 10, "128 KiB"), (1, 2000, "1 MiB")])
def test_variables_expand_only_so_far(copies, count, limit):
    env = [{"name": "V0", "value": "x" * 1000}]
    env += [{"name": f"V{n + 1}", "value": f"$(V{n})" * copies} for n in range(count)]
    pod = {"template": {"spec": {"containers": [{"image": "a", "env": env}]}}}
    job = {"apiVersion": "kubeflow.org/v1", "kind": "MPIJob", "metadata": {"name": "a"}}
    with pytest.raises(SdockerError, match=limit):
        mpijob.convert(json.dumps(job | {"spec": {"mpiReplicaSpecs": {"Launcher": pod, "Worker": pod}}}).encode())
