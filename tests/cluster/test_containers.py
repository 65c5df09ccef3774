"""Containers that belong to a job: -d, exec, and the commands that find them."""

import json
import re

import pytest
from lab import cleanup, driving, overrides, versions


def like_docker(user, docker, script):
    """The lines that a script prints with sdocker, which must be those that it prints with Docker."""
    script = 'status() { "$@" 2>/dev/null && echo "status 0" || echo "status $?"; }\n' + script
    ours = user.job(f'eval "$(sdocker as-docker ./bin)"\n{script}')
    assert ours == docker.job(script)
    return ours


def test_the_commands_give_dockers_output_and_statuses(user, docker):
    script = """
    id=$(docker run -d --name one -l a=1 --cidfile cid -e A=run -w /var lab/busybox sh -c \\
        'trap "echo got USR1" USR1; trap "exit 7" TERM; echo out; echo err >&2; while :; do sleep 0.1; done')
    test "$id" = "$(cat cid)"; echo ${#id}
    docker run -dit --name two lab/debian > /dev/null
    docker ps --format '{{.Names}} {{.Image}} {{.State}} {{.Command}}'
    docker container ls --filter label=a=1 --format 'table {{.Names}}\\t{{.Image}}\\t{{.State}}'
    docker ps --filter name=one --format '{{.Label "a"}}'
    docker --version | grep -o '^Docker version [0-9]' | cut -d' ' -f1,2
    docker inspect -f '{{slice .Name 1}} {{.State.OOMKilled}} {{if .State.Health}}x{{end}} {{.Config.Cmd}}' two
    docker ps | sed -n 1p | tr -s ' '
    test "$(docker ps -q --filter name=^/one$)" = "${id:0:12}"
    docker inspect -f '{{.Name}} {{.State.Running}} {{index .Config.Labels "a"}} {{.Config.WorkingDir}}' ${id:0:6}
    docker exec -e B=exec one sh -c 'echo $A $B $PWD; echo kept > /tmp/f'
    echo piped | docker container exec -i -w /tmp one sh -c 'cat - f'
    echo unread | docker exec one cat
    status docker exec one sh -c 'exit 3'
    docker kill -s USR1 one
    until docker logs one 2>&1 | grep -q USR1; do sleep 0.1; done
    docker logs one 2> stderr; cat stderr; docker logs --tail 1 one
    status docker rm one
    status docker run --name one lab/busybox true
    docker stop one; docker wait one; docker logs -f one 2> /dev/null
    docker ps -a --filter status=exited --format '{{.Names}} {{.Status}}' | cut -d' ' -f1-3
    for command in "exec one true" "kill one" "stop one" "logs none" "wait none" "rm none" "rm -f none" "stop none"; do
        status docker $command
    done
    status docker inspect nothing
    status docker run --name three lab/busybox sh -c 'exit 5'
    docker wait three; docker inspect --format '{{.State.Status}} {{.State.ExitCode}}' three
    docker run --rm --name four lab/busybox true; status docker rm four
    status docker run -d --rm lab/busybox missing | tail -1
    status docker run --rm --cidfile cid lab/busybox true
    docker kill two; docker wait two
    docker rm one two three
    docker ps -aq | wc -l
    """
    lines = like_docker(user, docker, script)
    assert "run exec /var" in lines and "one Exited (7)" in lines and lines[-1] == "0"


def test_detached_outlives_its_step_and_ends_with_the_job(either):
    script = """
    srun -n1 --gres=gpu:1 sdocker run -d --name c lab/debian sh -c 'trap "" TERM; cat /proc/self/cgroup; sleep 600' > id
    srun -n1 sdocker exec c cat /proc/self/cgroup > inside
    srun -n1 cat /proc/self/cgroup | sed s/step_3/step_2/ | diff - inside
    srun -n1 sdocker exec c sh -c 'nvidia-smi -L | wc -l; echo $CUDA_VISIBLE_DEVICES'
    srun -n1 --gres=none sdocker exec c sh -c 'nvidia-smi -L; echo "[$CUDA_VISIBLE_DEVICES]"'
    srun -n1 sdocker exec -d c sh -c 'sleep 1; echo later > /tmp/f'
    until sdocker exec c cat /tmp/f 2> /dev/null; do sleep 0.2; done
    sdocker logs c | grep -o 'step_[a-z0-9]*' | sort -u
    """
    home = "step_extern" if either.mode == "site" and versions.has_sites_keepers() else "step_1"
    assert either.job(script, "--gres=gpu:2") == ["1", "0", "No devices found.", "[]", "later", home]


def test_each_rank_of_an_exec_has_its_own_gpu(user):
    script = """
    sdocker run -d --name c lab/debian sleep 600 > id
    srun --gpus-per-task=1 nvidia-smi -L | sort > native
    srun --gpus-per-task=1 sdocker exec c nvidia-smi -L | sort | diff - native
    srun --gpus-per-task=1 sdocker exec c sh -c 'echo $RANK $CUDA_VISIBLE_DEVICES' | sort
    """
    assert user.job(script, "-n2 --gres=gpu:2") == ["0 0", "1 0"]


def test_an_exec_is_charged_to_its_step_and_ends_with_the_container(user):
    script = """
    sdocker run -d --name c lab/debian sleep 600 > id
    srun --mem=100M sdocker exec c dd if=/dev/zero of=/dev/null bs=300M count=1 2>&1 | grep -o 'Out Of Memory' || true
    sdocker exec c sh -c '(sleep 0.5; echo daemon > /tmp/f) > /dev/null 2>&1 &'
    until sdocker exec c cat /tmp/f 2> /dev/null; do sleep 0.2; done
    sdocker exec c sh -c 'touch started; exec sleep 600' & guest=$!
    until [ -e started ]; do sleep 0.1; done
    sdocker stop c; wait $guest || echo $?; sdocker wait c
    """
    assert user.job(script, "--mem=1G") == ["Out Of Memory", "daemon", "c", "137", "143"]


def test_exec_on_a_terminal(user):
    shell = user.terminal(
        "srun --pty bash -c 'sdocker run -d --name c lab/debian sleep 600; sdocker exec -it c bash --norc'"
    )
    shell.expect(r"\$ ")
    shell.type("echo flags=$-; exit 4\n")
    shell.expect(r"flags=\w*m")
    assert shell.finish() == 4


@pytest.mark.parametrize("ending", ["scancel $SLURM_JOB_ID", "scancel -s KILL $SLURM_JOB_ID", "exec tail /dev/zero"])
def test_a_detached_container_ends_however_the_job_does(user, ending):
    job = user.batch(
        f"""sdocker run -d lab/busybox sh -c 'trap "" TERM; sleep 600'; {ending}; sleep 600""", "--gres=gpu:1"
    )
    assert re.match(r"[0-9a-f]{64}\n", user.wait_job(job))
    cleanup.settle()


def test_a_requeued_job_can_use_its_name_again(user, root):
    script = "sdocker run -d --name c lab/busybox sleep 600 > /dev/null; "
    script += 'sdocker exec c sh -c "echo run \\$SLURM_RESTART_COUNT."'
    job = user.batch(
        f'{script}; [ "$SLURM_RESTART_COUNT" ] || {{ scontrol requeue $SLURM_JOB_ID; sleep 600; }}', "--requeue"
    )
    user.wait_for("run .")
    driving.until(lambda: root.run(f"scontrol update job={job} StartTime=now").returncode == 0, "the requeue")
    assert "run 1." in user.wait_job(job)


def test_containers_are_found_after_sdockerd_restarts(user):
    script = """
    sdocker run -d --name c -e A=1 lab/busybox sh -c 'echo logged; sleep 600' > id
    sdocker run --name old lab/busybox true
    echo ready; until [ -e go ]; do sleep 0.1; done
    sdocker exec c sh -c 'echo $A'; sdocker logs c; sdocker wait old; sdocker stop c; sdocker wait c; sdocker rm c
    """
    job = user.batch(script)
    user.wait_for("ready")
    driving.service("kill", "sdockerd")
    driving.service("start", "sdockerd")
    user.write("go", "")
    assert user.wait_job(job).split() == ["ready", "1", "logged", "0", "c", "143", "c"]


def test_other_jobs_and_users_see_nothing(user, other):
    shell = user.start("srun sh -c 'sdocker run -d --name c lab/busybox sleep 600; echo job $SLURM_JOB_ID.; cat'")
    container, job = shell.expect(r"(\w{64})\njob (\d+)\.").groups()
    script = f"""
    export SLURM_JOB_ID={job}
    sdocker ps -aq
    for command in "exec c true" "exec {container} true" "logs c" "kill c" "stop c" "rm c" "inspect c" "stats c"; do
        sdocker $command 2>&1 > /dev/null | grep -c 'No such' || true
    done
    sdocker rm -f {container}
    """
    for stranger in (user, other):
        assert stranger.job(script) == ["1"] * 8
    # The control: from the job itself, the same name is found.
    assert user.out(f"srun --jobid={job} --overlap sdocker exec c echo in") == "in"


def test_stats_inspect_and_a_terminal_log(user):
    script = """
    sdocker run -dt --name c lab/debian sh -c 'test -t 1 && echo terminal; dd if=/dev/zero of=/dev/null bs=100M' > id
    until [ "$(sdocker stats --no-stream --format '{{.MemPerc}}' c | cut -d. -f1)" -ge 25 ]; do :; done
    sdocker stats --no-stream --format json c; sdocker inspect --format json c; sdocker logs c
    sdocker run --name quiet lab/busybox true; sdocker logs quiet 2>&1 | grep -c 'keeps no log' || true
    """
    stats, inspection, *rest = user.job(script, "--mem=400M")
    assert 25 < float(json.loads(stats)["MemPerc"][:-1]) < 30 and float(json.loads(stats)["CPUPerc"][:-1]) > 0
    assert json.loads(inspection)[0]["Id"] == user.read("id").strip() and rest == ["terminal", "1"]
    assert b"\r" not in (user.files / "out").read_bytes()


def test_what_stays_is_removed_without_the_epilog(user):
    with overrides.replaced("/etc/sdocker/epilog", '#!/bin/sh\nrm -f "/run/sdocker/jobs/$SLURM_JOB_ID"', mode=0o755):
        user.job("sdocker run lab/busybox true; sdocker run -d lab/busybox true; sdocker run -d lab/busybox sleep 600")
        cleanup.settle()


def test_direct_mode_says_what_it_cannot_do(direct):
    direct.refused("srun sdocker run -d lab/busybox true", "direct mode")
    assert "direct mode" in direct.run("srun sdocker ps").stderr
    assert len(direct.out("srun sdocker run --cidfile cid lab/busybox true; cat cid")) == 64
    assert direct.out("sdocker images --format '{{.Repository}}' lab/busybox") == "lab/busybox"


def test_detaching_in_a_job_of_its_own_gets_a_warning(user):
    start = "srun sdocker run -d lab/busybox sleep 600"
    assert "ends with this job" in user.run(start).stderr
    done = user.run(f"salloc --quiet bash -c '{start}'")
    assert (done.returncode, done.stderr) == (0, "")
    assert user.out(f"sbatch --quiet --wait -J sdocker -o /dev/null -e errors --wrap '{start}'; cat errors") == ""
