"""`sdocker launch`, `sdocker submit`, and Slurm's commands inside a container."""

import pytest
from lab import cleanup, driving, versions

INSIDE = "srun sdocker run --slurm-commands lab/busybox sh"


@pytest.fixture(autouse=True)
def both_nodes(user):
    user.setup += "\nON="


def test_ssh_runs_in_a_like_container_with_the_nodes_gpus(user):
    remote = "'echo $(hostname) $A $(id -un) $PWD $(nvidia-smi -L | wc -l) $(cat); exit 9'"
    user.write(
        "script",
        f"cat /etc/mpi/hostfile; echo piped | ssh -o BatchMode=yes me@node2 -p 22 {remote}; "
        "echo $?; ssh other true; echo $?",
    )
    user.write("json.py", "raise SystemExit('a file of the user was imported')")
    done = user.run("salloc -Q -N2 -n4 --gpus-per-task=1 sdocker launch -e A=flag lab/debian sh script")
    assert done.stdout.splitlines() == [
        "node1 slots=3",
        "node2 slots=1",
        f"node2 flag user1 {user.directory} 1 piped",
        "9",
        "255",
    ]
    assert "other is not in /etc/mpi/hostfile" in done.stderr


def test_remote_steps_end_with_the_launcher(user):
    user.write("script", "ssh node2 'touch up; sleep 600' & until [ -e up ]; do sleep .1; done")
    user.batch("sdocker launch lab/busybox sh script; echo ended; sleep 600", "-N2")
    user.wait_for("ended")
    driving.until(
        lambda: not any("sdocker client" in each for each in cleanup.processes("node2")),
        "the remote container to go while the job still runs",
    )


def test_launch_refusals(user):
    user.refused("sdocker launch lab/openmpi mpirun x", "needs an allocation")
    user.refused("srun -n2 sdocker launch lab/openmpi mpirun x", "leave srun out")
    job = user.batch("#SBATCH -w node1\n#SBATCH hetjob\n#SBATCH -w node2\nsdocker launch lab/busybox true; echo $?")
    assert "2 parts of a heterogeneous job" in user.wait_job(job) and user.read("out").endswith("125\n")


def test_slurm_commands_in_any_image(anyone):
    anyone.write(
        "script",
        """
        squeue --noheader --jobs=$SLURM_JOB_ID --format=%u
        scontrol show hostnames 'a[1-2]'
        export NEW=exported; mkdir sub; cd sub
        echo piped | srun --overlap sh -c 'echo $NEW $(cat) $PWD $(readlink /bin/sh); exit 6' 2>/dev/null; echo $?
        printf '#!/bin/sh\\necho submitted $NEW' > job; sbatch --output=../out job >/dev/null
        """,
    )
    lines = anyone.out(f"{INSIDE} script").splitlines()
    assert lines == [anyone.name, "a1", "a2", f"exported piped {anyone.directory}/sub dash", "6"]
    anyone.wait_for("submitted exported")


def test_slurm_commands_only_on_request_and_only_for_their_user(user, other):
    assert user.run("srun sdocker run lab/busybox squeue").returncode == 127
    address = user.start(f"command {INSIDE.replace('srun', 'srun -w node1')} -c 'echo $SDOCKER_AGENT.; cat'").expect(
        r"(sdocker-\S+)\."
    )[1]
    other.refused(f"{INSIDE} -c 'SDOCKER_AGENT={address} squeue'", "can't reach")
    connect = f"s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET); s.connect('\\0{address}'); print(s.recv(1))"
    assert other.out("python3", input=f"import socket; {connect}") == "b''"


def test_signals_reach_a_command_outside(user):
    user.write(
        "script",
        "srun --overlap sh -c 'touch up; sleep 600' 2>/dev/null & until [ -e up ]; "
        "do sleep .1; done; kill $!; wait $!; echo $?",
    )
    assert int(user.out(f"{INSIDE} script")) > 128


def test_salloc_shell_in_a_container(user):
    shell = user.terminal("salloc -N2 --container-image=lab/debian")
    shell.expect(r"@node1.*\$ ")
    shell.type("srun sh -c 'echo $(hostname) $(ls /dev/.sdocker/shim)' | sort; srun -N1 --pty bash --norc\n")
    shell.expect(r"node1 /dev/.sdocker/shim\s+node2 /dev/.sdocker/shim")
    shell.expect(r"bash-\S+\$ ")
    shell.type("echo step $SLURM_STEP_ID; exit\n")
    shell.expect("step 1")
    shell.expect(r"@node1.*\$ ")
    shell.type("exit 0\n")
    assert shell.finish() == 0


MPIJOB = """\
apiVersion: v1
kind: Namespace
---
apiVersion: kubeflow.org/{version}
kind: MPIJob
metadata: {{name: packed}}
spec:
  cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - image: {image}
              command: [sh, -c]
              args: ['mpiexec -n 3 sh /in/rank && mpiexec /in/app && nvidia-smi -L']
    Worker:
      replicas: 3
      template:
        spec:
          containers:
            - image: {image}
              env: [{{name: TEXT, value: "it's $HOME"}}]
              resources: {{limits: {{cpu: 500m, memory: 0.25Gi, nvidia.com/gpu: 2}}}}
              volumeMounts: [{{name: in, mountPath: /in, readOnly: true}}]
          volumes: [{{name: in, hostPath: {{path: {directory}}}}}]
"""


@pytest.mark.parametrize(("version", "mpi"), [("v1alpha2", "openmpi"), ("v1", "mpich")])
def test_mpijob_with_more_workers_than_nodes(user, version, mpi):
    if mpi == "mpich":
        versions.require_mpich_across_nodes()
    user.program("world.c", f"mpicc.{mpi}", "app")
    user.write("rank", 'echo "$TEXT $(hostname) $(nvidia-smi -L | wc -l) $SLURM_JOB_NAME"')
    user.write(
        "job.yaml", MPIJOB.format(version=version, image=f"lab/{mpi}", directory=user.directory).replace("\n", "\r\n")
    )
    done = user.run("sdocker submit job.yaml --parsable --output=out")
    assert "Namespace" in done.stderr and "spec.cleanPodPolicy" in done.stderr
    lines = [line for line in user.wait_job(done.stdout.strip()).splitlines() if "setpgid" not in line]
    assert sorted(lines[:3]) == ["it's $HOME node1 4 packed"] * 2 + ["it's $HOME node2 2 packed"]
    # The launcher has no GPU, and so no nvidia-smi.
    assert lines[3] == "size 3 sum 3 on node1 node1 node2" and "nvidia-smi: not found" in lines[4]
