"""The command decides the container's life and status; signals and bytes pass exactly."""

import random
import signal

import pytest
from lab import cleanup, driving, nodes, overrides, versions


def test_exit_status(anyone):
    anyone.write("text", "not a program")
    cases = {"sh -c 'exit 42'": 42, "missing": 127, "./text": 126, "/etc": 126, "sh -c 'kill -SEGV $$'": 139}
    anyone.write("all", "\n".join(f"sdocker run lab/busybox {command}; echo $?" for command in cases))
    assert anyone.out("srun bash all").split() == [str(status) for status in cases.values()]


def test_a_command_line_in_quotes_gets_a_hint(user):
    done = user.run("srun sdocker run lab/busybox 'echo hi'")
    assert done.returncode == 127 and "leave out the quotes" in done.stderr


def test_slurm_sees_a_signal_death_as_one(anyone):
    native, inside = (anyone.run(f"srun {run} sh -c 'kill -USR1 $$'") for run in ("", "sdocker run lab/busybox"))
    assert "User defined signal 1" in native.stderr
    assert (inside.returncode, inside.stderr) == (native.returncode, native.stderr)


def test_the_commands_core_file_survives(user):
    if nodes.path("node1", "/proc/sys/kernel/core_pattern").read_text().strip() != "core":
        pytest.skip("this kernel sends core files elsewhere")
    user.run("ulimit -c unlimited; srun sdocker run lab/busybox sh -c 'kill -SEGV $$' marker-of-the-command")
    (core,) = user.files.glob("core*")
    assert b"marker-of-the-command" in core.read_bytes()


def test_stdio_is_byte_exact(anyone):
    data = random.Random(1).randbytes(3_000_000) + b"\r\n\x04\x03 no newline"
    anyone.write("errors", data[::-1])
    done = anyone.run("srun sdocker run -it lab/busybox sh -c 'cat; cat errors >&2'", input=data)
    assert (done.returncode, done.stdout == data, done.stderr == data[::-1]) == (0, True, True)


def test_a_closed_pipe_ends_the_command_quietly(anyone):
    done = anyone.run("srun bash -c 'sdocker run lab/busybox yes | head -1; echo ${PIPESTATUS[0]}'")
    assert (done.stdout, done.stderr) == ("y\n141\n", "")


@pytest.mark.parametrize("flags", ["", "--pid host"])
def test_background_processes_end_with_the_command(anyone, flags):
    daemon = "sh -c '(setsid sleep 4321 &); sleep 4321 & echo started'"
    assert (
        anyone.out(f"srun bash -c \"sdocker run {flags} lab/busybox {daemon}; pgrep -cf '^sleep 4321'; true\"")
        == "started\n0"
    )


def count_signals(user, launch, cancel):
    user.program("signals.c")
    job = user.batch(f"trap : USR1 USR2 HUP; {launch} sdocker run lab/debian ./signals; echo status $?")
    user.wait_for("ready")
    for name, number in (("USR1", 10), ("HUP", 1), ("USR2", 12)):
        user.out(f"scancel {cancel} --signal={name} {job}")
        user.wait_for(f"\n{number}\n")
    return [line for line in user.wait_job(job).splitlines() if not line.startswith("srun:")]


ONCE = ["ready", "10", "1", "12", "status 7"]


@pytest.mark.parametrize(("launch", "cancel"), [("srun", ""), ("", "--full")])
def test_signals_arrive_exactly_once(anyone, launch, cancel):
    assert count_signals(anyone, launch, cancel) == ONCE


def test_signals_arrive_once_when_slurm_signals_every_process(user, direct):
    versions.require_slurm("23.11", "SignalChildrenProcesses")
    with overrides.reconfigured("/etc/slurm/cgroup.conf", lambda text: text + "SignalChildrenProcesses=yes\n"):
        for who in (user, direct):
            for launch, cancel in (("srun", ""), ("", "--full")):
                assert count_signals(who, launch, cancel) == ONCE
                (who.files / "out").unlink()


def test_scancel_ends_a_command_that_ignores_term(anyone):
    anyone.program("signals.c")
    job = anyone.start("srun --job-name=stubborn sdocker run lab/debian ./signals")
    job.expect("ready")
    anyone.out("scancel --name=stubborn")
    job.expect(f"\n{signal.SIGTERM}\n")
    job.finish()


def test_sigkill_at_any_moment_leaves_nothing(anyone):
    # These delays fall into each phase of a start, of a keeper's too. The last ones must find the command running.
    script = """
    for delay in $(seq 0.005 0.005 0.05) $(seq 0.06 0.04 0.4); do
        timeout -s KILL $delay sdocker run lab/busybox sleep 6543 || test $? = 137 || echo failed
    done
    sdocker run lab/busybox sh -c 'touch up; exec sleep 6543' &
    until [ -e up ]; do kill -0 $! || exit; sleep 0.1; done
    kill -KILL $!
    while pgrep -f '^sleep 6543' > /dev/null; do sleep 0.1; done
    echo done; cat
    """
    anyone.write("kills", script)
    job = anyone.start("srun bash kills 2> /dev/null")
    job.expect("^done")
    driving.until(lambda: not cleanup.containers(), lambda: f"{cleanup.containers()} to go while the job still runs")


def test_scancel_kill_of_starting_ranks_leaves_nothing(anyone):
    for delay in (0, 0.1, 0.4):
        job = anyone.start("srun -n3 --job-name=doomed sh -c 'echo go; exec sdocker run lab/busybox sleep 600'")
        job.expect("go")
        anyone.out(f"sleep {delay}; scancel --signal=KILL --name=doomed")
        assert job.finish() != 0


def test_docker_kill_by_an_admin_ends_a_task_in_direct_mode(direct):
    job = direct.start("srun sdocker run --pid host lab/busybox sh -c 'echo up; sleep 600'")
    job.expect("up")
    nodes.admin("node1", "docker", "kill", cleanup.only_container())
    assert job.finish() == 137


def test_ranks_share_a_container_but_lines_do_not(either):
    either.write(
        "rank",
        "touch /tmp/$1-$SLURM_PROCID seen-$1-$SLURM_PROCID; "
        "until [ $(ls seen-$1-* | wc -l) = 3 ]; do sleep .1; done; echo $(ls /tmp)",
    )
    lines = either.out("srun -n3 bash -c 'sdocker run lab/busybox sh rank a; sdocker run lab/busybox sh rank b'")
    assert sorted(lines.splitlines()) == ["a-0 a-1 a-2"] * 3 + ["b-0 b-1 b-2"] * 3


def test_with_rm_a_name_is_taken_only_while_its_command_runs(user):
    user.out("srun bash -ec 'for i in 1 2 3; do sdocker run --rm --name mine lab/busybox true; done'")
    first = "sdocker run --name mine lab/busybox sh -c 'touch up; sleep 600' &"
    user.write("twice", f"{first} until [ -e up ]; do sleep .1; done; sdocker run --name mine lab/busybox true")
    user.refused("srun bash twice", "already in use")


@pytest.mark.parametrize("launch", ["srun --pty sdocker run -it", "srun --pty sdocker run"])
def test_job_control_on_a_terminal(anyone, launch):
    shell = anyone.terminal(f"{launch} lab/debian bash --norc")
    shell.expect(r"\$ ")
    shell.type("tty; stty size; sh -c 'echo run$((1+1)); exec sleep 600'\n")
    shell.expect(r"/dev/pts/\d+\s+24 80\s+run2")
    shell.type("\x1a")
    shell.expect("Stopped")
    shell.type("kill -9 %1; sh -c 'echo run$((1+2)); exec sleep 600'\n")
    shell.expect("run3")
    shell.type("\x03")
    shell.expect(r"\$ ")
    shell.type("exit 3\n")
    assert shell.finish() == 3
    assert "no job control" not in shell.seen


def test_terminal_follows_resizes_and_is_restored(user):
    shell = user.terminal("srun --pty bash --norc")
    shell.expect(r"\$ ")
    user.write("wait", "trap 'stty size; exit' WINCH; echo watching; while sleep .1; do :; done")
    shell.type("a=$(stty -g); sdocker run -it lab/debian bash wait; [ $a = $(stty -g) ]; echo same=$?\n")
    shell.expect("watching")
    shell.resize(40, 120)
    shell.expect(r"40 120\s+same=0")


def test_ctrl_z_and_fg_without_t(user):
    shell = user.terminal("srun --pty bash --norc")
    shell.expect(r"\$ ")
    shell.type("sdocker run lab/debian sh -c 'echo run$((1+1)); read line; echo got $line'\n")
    shell.expect("run2")
    shell.type("\x1a")
    shell.expect("Stopped")
    shell.type("fg\n")
    shell.expect("sdocker run")
    shell.type("it\n")
    shell.expect("got it")


def test_a_later_step_has_fresh_files_and_its_own_mounts(user):
    first = "srun sdocker run --rm lab/busybox touch /tmp/old"
    second = "srun sdocker run --name c -v /etc:/e lab/busybox sh -c 'ls /tmp; cat /e/hostname'"
    assert user.job(f"{first}; sdocker ps -aq; {second}; sdocker ps -a --format '{{{{.Names}}}}'") == ["node1", "c"]
