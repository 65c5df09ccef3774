"""Starts share the keeper, its worker and one connection to sdockerd. None may see or keep anything of another's."""

import pytest
from lab import nodes, overrides

# The first start leaves a keeper in the batch step, if there is no sdockerd.
PROCESSES = """
    sdocker run --rm lab/busybox true
    keeper=$(ps -o ppid= -p $(pgrep -u $UID squashfuse) | xargs)
    worker=$(pgrep -P $keeper -x sdocker-worker)
"""


def test_tasks_that_start_together_keep_their_own_surroundings(either):
    script = """
    for n in 1 2 3 4 5 6; do
        mkdir $n
        (cd $n; umask 0${n}7; N=$n sdocker run --rm -e N -v ./new:/new --cpus 99$n lab/busybox true 2> errors || true
         N=$n sdocker run --rm -e N -v ./new:/new lab/busybox sh -c 'echo $N ${PWD##*/} > /new/seen') &
    done
    wait
    for n in 1 2 3 4 5 6; do echo $(cat $n/new/seen) $(stat -c %a $n/new) $(grep -o '99[0-9]' $n/errors | sort -u); done
    readlink /proc/$keeper/cwd
    awk '/Umask/ {print $2}' /proc/$keeper/status
    """
    assert either.job(PROCESSES + script) == [*(f"{n} {n} 7{7 - n}0 99{n}" for n in range(1, 7)), "/", "0022"]


def test_starts_leave_nothing_in_the_keeper_and_a_dead_worker_is_replaced(user):
    script = """
    starts() {
        sdocker run --rm -u 0 --hostname other lab/busybox true
        sdocker run --rm --ulimit nofile=100 lab/busybox true
        sdocker run --rm --pull never absent true 2> /dev/null || true
        sdocker run --rm -v /etc/hosts:/bin lab/busybox true 2> /dev/null || true
    }
    # The keeper may keep one socket to sdockerd.
    held() { ls /proc/$keeper/fd /proc/{$keeper,$worker}/task /proc/$worker/fd | wc -l; }
    starts
    before=$(held)
    for _ in 1 2 3 4; do starts; done
    while (($(held) > before + 1)); do sleep 0.1; done
    sdocker run --rm --pid host lab/busybox sh -c "ls /proc/$worker/root/ 2>&1 | grep -o 'Permission denied'" || true
    sdocker run --rm lab/busybox grep CapPrm /proc/1/status
    sdocker run -d --name service lab/busybox sleep 600 > /dev/null
    kill -KILL $worker
    until grep -q zombie /proc/$worker/status; do sleep 0.1; done
    sdocker run --rm lab/busybox echo started
    sdocker exec service echo still runs
    sdocker rm -f service > /dev/null
    """
    assert user.job(PROCESSES + script) == ["Permission denied", f"CapPrm:\t{0:016}", "started", "still runs"]


def test_a_retag_in_the_nodes_docker_holds_for_the_jobs_next_start(docker):
    script = """
    for image in busybox debian busybox; do
        docker tag lab/$image moving
        sdocker run --rm --quiet moving sh -c 'test -e /etc/debian_version && echo debian || echo busybox'
    done
    """
    try:
        assert docker.job(script) == ["busybox", "debian", "busybox"]
    finally:
        nodes.admin("node1", "docker", "rmi", "moving")


@pytest.mark.parametrize("gpus", ["", "--gres=gpu:2"])
def test_with_no_admin_most_ranks_start_no_python(alone, gpus):
    script = nodes.path("node1", "/opt/sdocker/bin/_sdocker").read_text()
    counting = script.replace("import sys\n", "import sys\nprint('python', flush=True)\n", 1)
    # The step's keeper ends with its last task, so each rank stays until all have come.
    together = "touch rank$SLURM_PROCID; until [ $(ls rank? | wc -l) = 8 ]; do sleep 0.1; done; echo ran"
    with overrides.replaced("/opt/sdocker/bin/_sdocker", counting, mode=0o755):
        lines = alone.out(f"srun -n8 {gpus} sdocker run --rm lab/busybox sh -c '{together}'").split()
    # One that comes just as another takes the turn goes on alone.
    assert lines.count("ran") == 8 and 1 <= lines.count("python") <= 3
