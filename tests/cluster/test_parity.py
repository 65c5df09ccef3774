"""A containerised task behaves as it would under plain srun: one probe, run natively and inside, must agree."""

import pytest
from lab import driving

PROBE = "./probe native sdocker run lab/debian ./probe inside"
# Unusual values, so that agreeing on defaults proves nothing.
ODD = "umask 027; ulimit -Sn 777; ulimit -Ss 4000; ulimit -Sc 5; ulimit -Sl 64;"
WRAPPED = (
    "trap '' HUP PIPE; ulimit -Hn 5000; exec 7</etc/hostname 3>>log; "
    f"nice -n 3 choom -n 250 -- numactl --interleave=all {PROBE}"
)
LAUNCHES = {
    "srun": (f"srun --gres=gpu:2 {PROBE}", 1),
    "ranks": (f"ON= srun -N2 -n4 --gpus-per-task=1 --mpi=pmi2 {PROBE}", 4),
    "bound": (f"srun -n2 --cpu-bind=cores {PROBE}", 2),
    "wrapped": (f'srun --gres=gpu:1 bash -c "{WRAPPED}"', 1),
    "pty": (f"srun --gres=gpu:1 --pty {PROBE}", 1),
    "salloc": (f"salloc --gres=gpu:3 srun --gres=gpu:1 {PROBE}", 1),
    "salloc shell": ("salloc --gres=gpu:2", 1),
    "sbatch": (f"sbatch --gres=gpu:2 --wrap '{PROBE}; touch done'", 1),
    "srun in sbatch": (f"sbatch -n2 --gres=gpu:2 --wrap 'srun --gpus-per-task=1 {PROBE}; touch done'", 2),
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_probe_finds_no_difference(anyone, launch):
    script, ranks = LAUNCHES[launch]
    anyone.program("probe.c")
    if launch == "salloc shell":
        shell = anyone.terminal(ODD + script)
        shell.expect(r"@node1.*\$ ")
        shell.type(f"{PROBE.replace('run', 'run -it')}; exit\n")
        assert shell.finish() == 0
    elif launch == "pty":
        assert anyone.terminal(ODD + script).finish() == 0
    else:
        anyone.out(ODD + script)
    if "sbatch" in launch:
        driving.until((anyone.files / "done").exists, "the job")
    for rank in range(ranks):
        native, inside = (sorted(anyone.read(f"{name}.{rank}").splitlines()) for name in ("native", "inside"))
        if anyone.mode == "direct":
            # The one documented difference: without root, no process can be moved into Slurm's cgroups.
            native, inside = ([line for line in lines if not line.startswith("cgroup ")] for lines in (native, inside))
        assert "umask 27" in native
        assert any(line.startswith("gpu ") for line in native) == (launch != "bound")
        assert inside == native


def test_control_plain_docker_differs(docker):
    docker.program("probe.c")
    same_user = "-u 2003:2003 -v /etc/passwd:/etc/passwd -v /etc/group:/etc/group -v $PWD:$PWD -w $PWD"
    docker.out(
        f"{ODD} srun --gres=gpu:1 ./probe native docker run --rm --gpus all {same_user} lab/debian ./probe inside"
    )
    differing = set(docker.read("native.0").splitlines()) ^ set(docker.read("inside.0").splitlines())
    assert {"gpu", "umask", "limit", "cgroup", "group", "fd"} <= {line.split()[0] for line in differing}
