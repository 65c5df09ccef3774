"""Ranks in containers form one world on two nodes, by every usual launcher."""

import re

import pytest
from lab import cleanup, driving, nodes, overrides, versions
from lab.settings import CHECKOUT, NODES

WORLD = "size 4 sum 6 on node1 node1 node2 node2"
TWO_BY_TWO = "-N2 --ntasks-per-node=2"
HERE = "--container-mounts=. --container-workdir=$PWD"
LAUNCHERS = {
    "pmix": "srun --mpi=pmix sdocker run lab/openmpi ./openmpi",
    "pmi2": "srun --mpi=pmi2 sdocker run lab/mpich ./mpich",
    "mpirun": "mpirun.openmpi sdocker run lab/openmpi ./openmpi",
    "hydra": "mpiexec.mpich sdocker run lab/mpich ./mpich",
    "launch openmpi": "sdocker launch lab/openmpi mpirun ./openmpi",
    "launch mpich": "sdocker launch lab/mpich mpiexec ./mpich",
}
EXAMPLES = re.findall(r"```(sh|yaml)\n(.*?)```", (CHECKOUT / "docs/mpi.md").read_text(), re.S)


def job(user, script, options=TWO_BY_TWO):
    """The output of a batch job that has both MPIs' builds of the test program."""
    if "./mpich" in script and "-w node1" not in options:
        versions.require_mpich_across_nodes()
    user.setup += "\nON="
    for name in ("openmpi", "mpich"):
        user.program("world.c", f"mpicc.{name}", name)
    (user.files / "out").unlink(missing_ok=True)
    output = user.wait_job(user.batch(f"{script}\necho status $?", options))
    # A launcher's own srun isn't quiet, and says so if the last step has not quite ended.
    # Open MPI warns if its child has executed before it could set that child's group, in containers or not.
    output = re.sub(r"(srun: (Job \d+ step creation|Step created)|\[\S+\] plm:ssh: Warning: setpgid).*\n", "", output)
    # An image that a test has made is converted at its first use.
    return re.sub(r"sdocker: converting .*\n", "", output)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_one_world_on_uneven_nodes_and_a_failing_rank_ends_it(user, launcher):
    # Without -K, srun leaves PMI2's other ranks waiting, in containers or not.
    # PMI2 answers MPI_Abort by killing every rank, and Hydra answers exit by merging their statuses.
    failing = LAUNCHERS[launcher].replace("srun", "srun -K") + (" exit" if launcher.startswith("pmi") else " abort")
    output = job(user, f"{LAUNCHERS[launcher]}; echo status $?; {failing}", "-N2 -n4")
    assert "size 4 sum 6 on node1 node1 node1 node2\nstatus 0\n" in output
    if "srun" in failing:
        assert re.search(r"task 3: Exited with exit code 7", output) and not output.endswith("status 0\n")
    else:
        assert output.endswith("status 7\n")


def all_launchers(flags):
    lines = (re.sub(r"(sdocker \w+)", rf"\1 {flags}", line) for line in LAUNCHERS.values())
    return "\n".join(f"{line} || echo failed" for line in lines)


def test_every_launcher_with_no_admin(alone):
    assert job(alone, all_launchers("")) == f"{WORLD}\n" * len(LAUNCHERS) + "status 0\n"


@pytest.mark.parametrize("either", ["site", pytest.param("alone", marks=pytest.mark.slow)], indirect=True)
def test_every_launcher_with_root_inside(either):
    # Open MPI's mpirun wants these of root, as it does in Docker.
    flags = "-u 0 -e OMPI_ALLOW_RUN_AS_ROOT=1 -e OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"
    assert job(either, all_launchers(flags)) == f"{WORLD}\n" * len(LAUNCHERS) + "status 0\n"


@pytest.mark.parametrize("launcher", ["pmix", "hydra", "launch openmpi"])
def test_direct_mode(direct, launcher):
    assert f"{WORLD}\nstatus 0\n" in job(direct, LAUNCHERS[launcher])


def test_container_image(user):
    script = (
        f"srun --mpi=pmix --container-image=lab/openmpi {HERE} ./openmpi; "
        f"srun --mpi=pmi2 --container-image=lab/mpich {HERE} ./mpich"
    )
    assert job(user, script) == f"{WORLD}\n{WORLD}\nstatus 0\n"


@pytest.mark.parametrize(("kind", "text"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_docs_examples(user, kind, text):
    user.program("world.c", "mpicc.openmpi", "app")
    user.write("example", text.replace("/home/user1", user.directory))
    submit = "sdocker submit example" if kind == "yaml" else "command sbatch"
    number = user.out(f"{submit} --parsable --output=out {'example' * (kind == 'sh')}")
    assert WORLD in user.wait_job(number)


def test_the_image_has_no_munge_to_reach(user):
    # The control: PMIx offers munge first, and fails where the image can't use it.
    assert user.out("srun sdocker run lab/openmpi sh -c 'command -v munge; ls /run/munge; true' 2>/dev/null") == ""
    assert WORLD not in job(user, LAUNCHERS["pmix"].replace("run lab", "run -e PMIX_MCA_psec=munge lab"))


def test_docker0_does_not_hang_open_mpi(user):
    for node in NODES:
        assert "172.17.0.1" in nodes.admin(node, "ip", "address", "show", "docker0")
    tcp = "export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp;"
    assert WORLD in job(user, f"{tcp} {LAUNCHERS['pmix']}")
    without = LAUNCHERS["pmix"].replace("run lab", "run -e OMPI_MCA_btl_tcp_if_exclude= lab")
    assert WORLD not in job(user, f"{tcp} timeout 6 {without}")


@pytest.mark.parametrize(
    "launch",
    [
        "srun --mpi=pmix --gpus-per-task=1 sdocker run lab/openmpi ./openmpi exchange",
        "srun --mpi=pmix --multi-prog ranks",
        "srun --mpi=pmi2 --gpus-per-task=1 sdocker run lab/mpich ./mpich exchange",
    ],
)
def test_shared_memory_between_containers_with_tcp_off(user, launch):
    user.write("ranks", "0 sdocker run lab/openmpi ./openmpi exchange\n1 sdocker run test/other ./openmpi exchange\n")
    no_tcp = "export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_smsc=cma UCX_TLS=self,sm;"
    log = nodes.path("node1", "/var/log/sdocker/audit.log")
    before = len(log.read_text().splitlines()) if log.exists() else 0
    with overrides.image("test/other", base="lab/openmpi"):
        assert job(user, f"{no_tcp} {launch}", "-w node1 -n2 --gres=gpu:2") == "size 2 sum 1 on node1 node1\nstatus 0\n"
    cleanup.settle()
    assert len(log.read_text().splitlines()) == before + 2


def test_control_private_namespaces_break_shared_memory(user):
    launch = (
        "srun -K --mpi=pmix --gpus-per-task=1 sdocker run --pid private --ipc private lab/openmpi ./openmpi exchange"
    )
    assert "size 2" not in job(
        user, f"OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader timeout 10 {launch}", "-w node1 -n2 --gres=gpu:2"
    )


def test_log_driver(user, direct):
    script = "sdocker run --name c --log-driver json-file lab/busybox sh -c 'echo out; echo err >&2; cat; exit 3'"
    text = "x" * 50_000
    done = user.run("srun bash", input=f"{script} < <(echo {text}); echo $?; sdocker logs c > out 2> errors")
    assert (done.stdout, done.stderr) == (f"out\n{text}\n3\n", "err\n")
    assert (user.read("out"), user.read("errors")) == (f"out\n{text}\n", "err\n")

    run = direct.start(f"srun {script.replace('--name c', '')} 2>errors")
    run.expect("out")
    name = cleanup.only_container()
    driving.until(
        lambda: sorted(nodes.admin("node1", "docker", "logs", name).split()) == ["err", "out"], "Docker's log"
    )
    run.process.stdin.write(text.encode())
    assert run.finish() == 3 and run.seen == f"out\n{text}" and direct.read("errors").startswith("err\n")


def test_torch_variables(user):
    show = "sdocker run lab/busybox sh -c 'echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR $MASTER_PORT'"
    launches = [f"srun {show}", f"srun {show}", f"mpirun.openmpi {show}", f"MASTER_PORT=1234 mpiexec.mpich {show}"]
    lines = job(user, "\n".join(f"{launch} | sort" for launch in launches)).splitlines()
    ports = []
    for start in range(0, 16, 4):
        ports.append(lines[start].split()[-1])
        assert lines[start : start + 4] == [f"{rank} {rank % 2} 4 node1 {ports[-1]}" for rank in range(4)]
    assert len(set(ports)) == 4 and ports[3] == "1234"
