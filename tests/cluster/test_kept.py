"""Containers that outlive their job."""

import contextlib
import random
import re

import pytest
from lab import driving, nodes, overrides

ON_NODE2 = "ON=--nodelist=node2; "
LISTING = "cd /usr/share/base-files; find . /opt -printf '%p %y %m %l\\n' -type f -exec md5sum {} + | sort | md5sum"


@pytest.fixture
def user(users):
    return users("user1", "export SDOCKER_STORE=$PWD/.store")


@pytest.fixture
def patient():
    """The lab's own KillWait leaves a busy machine too little time."""
    with overrides.reconfigured("/etc/slurm/slurm.conf", lambda text: text.replace("KillWait=2", "KillWait=20")):
        yield


def layers(user):
    return sorted((user.files / ".store/layers").iterdir())


def test_a_later_job_on_another_node_goes_on_with_it(either):
    either.write("step", 'echo "$A $(hostname) $(ls /dev/nvidia[0-9]* 2> /dev/null | wc -l)" >> ~/log; cat ~/log')
    first = "A=kept srun sdocker run -q --keep --name dev -e A -v data:/data lab/debian sh step"
    assert either.out(first) == "kept node1 0"
    assert not (either.files.parent / "sdocker-output").exists()
    assert either.out("sdocker ps -a --format '{{.Names}} {{.Image}} {{.State}}'", "node2") == "dev lab/debian exited"
    assert "kept container dev" in either.run("sdocker volume rm data").stderr
    either.out("sdocker rmi lab/debian; sdocker image prune -af")
    later = either.run(
        f"{ON_NODE2}cd /; SDOCKER_STORE={either.directory}/.store srun --gres=gpu:2 sdocker start -a dev"
    )
    assert (later.stdout, later.stderr) == ("kept node1 0\nkept node2 2\n", "")
    assert either.out("sdocker inspect -f '{{.State.ExitCode}} {{.Config.Cmd}}' dev") == "0 [sh step]"
    assert either.out("sdocker rm dev; sdocker volume rm data; sdocker ps -aq; ls -A .store/kept") == "dev\ndata"


@pytest.mark.slow
def test_scancel_saves_it_and_no_second_job_gets_it(patient, either):
    either.write("step", "cat /note; trap 'echo trapped > /note' TERM; echo up; while :; do sleep 0.1; done")
    create = "sdocker create -q --keep --name dev lab/busybox sh -c '[ -e /note ] && cat /note || . ./step'"
    job = either.batch(f"{create}\nsrun sdocker start -a dev")
    either.wait_for("up")
    assert f"in use by job {job} on node1" in either.run(f"{ON_NODE2}srun sdocker start -a dev").stderr
    assert f"in use by job {job} on node1" in either.run("sdocker rm -f dev").stderr
    either.out(f"scancel {job}")
    either.wait_job(job)
    later = either.run(f"{ON_NODE2}srun sdocker start -a dev")
    assert (later.stdout, later.stderr) == ("trapped\n", "")


@pytest.mark.slow
def test_the_time_limit_saves_a_detached_one(patient, either):
    either.write("step", "[ -e /note ] && exec cat /note; trap 'echo trapped > /note; exit' TERM; sleep 600 & wait")
    job = either.batch("sdocker run -qd --keep --name dev lab/busybox sh step; echo up; sleep 600", "--time=10")
    either.wait_for("up")
    nodes.admin("node1", "scontrol", "update", f"job={job}", "EndTime=now+2")
    assert "TIME LIMIT" in either.wait_job(job)
    later = either.run("srun sdocker start -a dev")
    assert (later.stdout, later.stderr) == ("trapped\n", "")


@pytest.mark.slow
def test_a_shell_on_a_terminal_is_saved_at_scancel(patient, either):
    screen = either.terminal("srun --pty sdocker run -q --keep --name dev -it lab/debian bash")
    screen.expect(r"\$ ")
    screen.type("echo precious > ~/note; echo job $SLURM_JOB_ID\n")
    job = screen.expect(r"job (\d+)")[1]
    either.out(f"scancel {job}")
    either.wait_job(job)
    later = either.run(f"{ON_NODE2}srun sdocker start -ai dev", input="cat ~/note")
    assert (later.stdout, later.stderr) == ("precious\n", "")


@pytest.mark.slow
def test_the_last_save_leaves_out_a_large_change_that_is_saved_already(patient, user):
    large = "head -c 314572800 /dev/urandom > /tmp/big; md5sum /tmp/big; trap 'echo trapped > /note; exit' TERM"
    user.write("step", f"[ -e /note ] && exec md5sum /tmp/big; {large}; echo up; sleep 600 & wait")
    job = user.batch("srun sdocker run -q --keep --name dev lab/busybox sh step")
    written = user.wait_for("up")
    size = "sdocker inspect -f '{{.Size}}' $(sdocker inspect -f '{{.Image}}' dev)"

    def settled():
        is_idle = not any((user.files / ".store/partial").iterdir())
        return is_idle and 300 * 2**20 < int(user.run(size).stdout or 0) < 310 * 2**20 and layers(user)

    before = driving.until(settled, "a save in the background")
    user.out(f"scancel {job}")
    user.wait_job(job)
    (last,) = {*layers(user)} - {*before}
    assert last.stat().st_size < 2**20
    later = user.run(f"{ON_NODE2}srun sdocker start -a dev")
    assert "/tmp/big" in later.stdout and later.stdout in written and later.stderr == ""


@pytest.mark.slow
def test_after_a_kill_it_is_at_its_last_save(user):
    user.write("step", "[ -e /big ] && exec md5sum /big; head -c 20000000 /dev/urandom > /big; md5sum /big; sleep 600")
    job = user.batch("sdocker run -q --keep --name dev lab/busybox sh step")
    written = user.wait_for("/big")
    holds_it = "sdocker inspect -f '{{.Size}}' $(sdocker inspect -f '{{.Image}}' dev)"
    driving.until(lambda: int(user.run(holds_it).stdout or 0) > 20000000, "a save in the background")
    nodes.admin("node1", "sh", "-c", f"kill -KILL $(scontrol listpids {job} | awk 'NR > 1 {{print $1}}' | {OWN}); :")
    user.wait_job(job)
    assert user.out("sdocker ps -a --format '{{.Status}}'").startswith("Exited (137)")
    later = user.run(f"{ON_NODE2}srun sdocker start -a dev")
    assert later.stdout.strip() in written
    assert re.search(rf"job {job} ended before .* last save, of 20\d\d-", later.stderr)
    assert user.run("srun sdocker start -a dev").stderr == ""


# Of the pids on stdin, those of user1.
OWN = "xargs -I@ find /proc/@ -maxdepth 0 -user user1 -printf '%f\\n'"


def random_changes(chance):
    def path():
        return "/".join(
            [chance.choice(["/opt", "/usr/share/base-files"]), *chance.choices("ab", k=chance.randint(1, 3))]
        )

    forms = ["mkdir -p {0}", "mkdir -p {0}", "echo $RANDOM >> {0}", "rm -rf {0}", "mv -T {0} {1}", "ln -sT {1} {0}"]
    forms += ["ln -T {0} {1}", "chmod 750 {0}", "rm -rf {0}; mkdir {0}", "rm -f /usr/share/base-files/motd"]
    return "; ".join(chance.choice(forms).format(path(), path()) for _ in range(25))


@pytest.mark.slow
def test_saves_in_the_background_add_up_to_the_containers_files(either):
    chance = random.Random(22)
    for number in range(12):
        large = f"rm -f /big*; head -c 17M /dev/zero > /big{number}"
        either.write(f"changes{number}", f"{{ {random_changes(chance)}; }} 2> /dev/null; {large}")
    either.write("list", LISTING)
    lines = either.job("""
        image() { grep -o '"image": "sha256:[0-9a-f]*", "base' .store/kept/dev/record; }
        sdocker create -q --keep --name dev lab/debian sleep infinity > /dev/null
        sdocker start dev > /dev/null
        for number in $(seq 0 11); do
            before=$(image); sdocker exec dev bash changes$number
            [ $((number % 3)) = 2 ] || { while [ "$(image)" = "$before" ]; do sleep 0.2; done; continue; }
            sdocker exec dev sh list; sdocker restart dev > /dev/null; sdocker exec dev sh list
        done
        sdocker rm -f dev > /dev/null; ls .store/kept
    """)
    assert lines[::2] == lines[1::2] and len({*lines}) == 4


@pytest.mark.slow
def test_a_hundred_starts_leave_one_small_layer(user):
    user.out("srun sdocker create -q --keep --name dev lab/busybox sh -c 'echo >> /count; wc -l < /count'")
    base = layers(user)
    for count in range(10, 101, 10):
        assert user.job("for _ in $(seq 10); do sdocker start -a dev; done")[-1] == str(count)
    (own,) = {*layers(user)} - {*base}
    (entry,) = (user.files / ".store/images").iterdir()
    assert own.stat().st_size < 16384 and entry.stat().st_size < 4096
    assert user.out("sdocker rm dev; find .store/layers .store/images -type f") == "dev"


@pytest.mark.slow
def test_a_store_that_cannot_be_written_loses_nothing(user):
    user.write("step", "[ -e /note ] && exec cat /note; echo precious > /note; chmod 500 .store/layers")
    lines = user.job("""
        sdocker run -q --keep --name dev lab/busybox sh step 2> refusal || echo $?
        sdocker cp dev:/note rescued; cat rescued
        chmod 700 .store/layers; while [ "$(ls .store/kept/dev/pins)" ]; do sleep 0.2; done
        sdocker start -a dev
    """)
    assert lines == ["125", "precious", "precious"]
    assert "can't save dev: can't write to the image store" in user.read("refusal")


def test_stop_fails_if_a_detached_one_cannot_be_saved(user):
    lines = user.job("""
        sdocker run -qd --keep --name dev lab/busybox sleep 600 > /dev/null
        sdocker exec dev touch /first; sdocker stop dev
        sdocker start dev; sdocker exec dev touch /second
        chmod 500 .store/layers; sdocker stop dev 2> refusal || echo $?
        sdocker logs dev 2> log; chmod 700 .store/layers
    """)
    assert lines == ["dev", "dev", "1"] and "dev has stopped, but its changes are not saved" in user.read("refusal")
    assert "can't write to the image store" in user.read("log")


@contextlib.contextmanager
def small_store(user, size):
    store = f"{user.directory}/.store"
    user.out("mkdir .store")
    nodes.admin("node1", "mount", "-t", "tmpfs", "-o", f"size={size},uid={user.uid}", "tmpfs", store)
    try:
        yield
    finally:
        nodes.admin("node1", "umount", "--lazy", store)


@pytest.mark.slow
def test_a_full_store_loses_nothing(user):
    user.write("step", "[ -e /big ] && exec wc -c /big; head -c 8000000 /dev/urandom > /big")
    with small_store(user, "16m"):
        lines = user.job("""
            head -c 10000000 /dev/zero > .store/ballast
            sdocker run -q --keep --name dev lab/busybox sh step 2> refusal || echo $?
            rm .store/ballast; while [ "$(ls .store/kept/dev/pins)" ]; do sleep 0.2; done
            sdocker start -a dev
        """)
    assert lines == ["125", "8000000 /big"] and "No space left" in user.read("refusal")


@pytest.mark.slow
def test_a_store_that_is_full_until_the_jobs_end_keeps_the_save_before(user):
    with small_store(user, "8m"):
        user.out("srun sdocker run -q --keep --name dev -i lab/busybox sh", input="echo precious > /note")
        full = user.run("srun sdocker start -ai dev", input="rm /note; head -c 12000000 /dev/urandom > /big")
        driving.cancel_jobs()
        user.out("sdocker image prune")
        later = user.run("srun sdocker start -ai dev", input="cat /note; test ! -e /big")
    assert full.returncode == 125 and "No space left" in full.stderr
    assert (later.returncode, later.stdout) == (0, "precious\n") and "at its last save" in later.stderr


def saves_held_up(user):
    """Replaces the program that writes a layer with one that says `saving` in the file `held`, and waits."""
    held = f"#!/bin/sh\necho saving > {user.directory}/held; exec sleep 600\n"
    return overrides.replaced("/usr/bin/mksquashfs", held, mode=0o755)


def test_a_keeper_that_dies_during_the_last_save_fails_the_task(either):
    either.out("srun sdocker run -q --keep --name dev lab/busybox sh -c 'echo >> /count; wc -l < /count'")
    with saves_held_up(either):
        task = either.start("srun sdocker start -a dev")
        either.wait_for("saving", "held")
        either.out("kill -KILL $(pgrep --oldest -u $UID -x sdocker-keeper)")
        assert task.finish() == 125
        driving.cancel_jobs()
    assert "files may be unsaved, as this job's keeper on the node has died" in task.seen
    later = either.run("srun sdocker start -a dev")
    assert (later.returncode, later.stdout) == (0, "2\n") and "at its last save" in later.stderr


@pytest.mark.slow
def test_a_last_save_that_is_cut_off_keeps_the_save_before(user):
    user.out("srun sdocker run -q --keep --name dev -i lab/busybox sh", input="echo precious > /note")
    before = layers(user)
    with saves_held_up(user):
        job = user.batch("echo 'rm /note; touch /new' | sdocker start -ai dev")
        user.wait_for("saving", "held")
        user.out(f"scancel {job}")
        user.wait_job(job)
    user.out("sdocker image prune")
    assert layers(user) == before and not any((user.files / ".store/partial").iterdir())
    later = user.run(f"{ON_NODE2}srun sdocker start -ai dev", input="cat /note; test ! -e /new")
    assert (later.returncode, later.stdout) == (0, "precious\n") and f"job {job} ended before" in later.stderr


@pytest.mark.slow
def test_a_save_first_frees_earlier_ones_that_had_to_stay(user):
    fill = "head -c 4000000 /dev/urandom > /big"
    with small_store(user, "16m"):
        # While another node writes to the store, nothing can be freed.
        user.out("mkdir -p .store/partial/elsewhere@1.1.0")
        user.out("srun sdocker run -q --keep --name dev -i lab/busybox sh", input=fill)
        user.out("srun sdocker start -ai dev", input=fill)
        user.out("rmdir .store/partial/elsewhere@1.1.0")
        written = user.out("srun sdocker start -ai dev", input=f"{fill}; md5sum /big")
        assert user.out("srun sdocker start -ai dev", input="md5sum /big") == written


def test_a_base_that_was_named_by_its_id_stays(user):
    lines = user.job("""
        sdocker run -q --name c lab/busybox touch /base
        base=$(sdocker commit c mine); sdocker tag lab/busybox mine
        sdocker run --keep --name dev ${base:7:12} touch /new
        sdocker run --rm --pull never $base ls /base
        sdocker rm dev
        sdocker run --rm --pull never $base ls /base
        sdocker image prune > /dev/null; ls .store/images | wc -l
    """)
    assert lines == ["/base", "dev", "/base", "1"]


@pytest.mark.slow
def test_a_damaged_record_names_the_image_that_has_the_files(user):
    user.out("srun sdocker run -q --keep --name dev lab/busybox sh -c 'echo precious > /note'")
    user.write(".store/kept/dev/record", '{"version": 1, "na')
    assert "can't read" in user.run("sdocker ps -a").stderr
    user.out("sdocker image prune -af")
    image = re.search(r"in the image (\w+)", user.run("srun sdocker start -a dev").stderr)[1]
    assert user.out(f"sdocker tag {image} mine; sdocker rm dev; srun sdocker run mine cat /note") == "dev\nprecious"


@pytest.mark.slow
def test_refusals_and_the_name_docker(user, direct):
    direct.refused("srun sdocker run --keep --name dev lab/busybox true", "--keep", "direct mode")
    user.refused("srun sdocker run --keep lab/busybox true", "--name")
    user.refused("srun sdocker run --keep --rm --name dev lab/busybox true", "--rm")
    user.refused("srun -n2 sdocker run --keep --name dev lab/busybox true", "one task")
    lines = user.job("""
        eval "$(sdocker as-docker ./bin)"
        sdocker run -q --keep --name dev lab/busybox true
        sdocker run --keep --name dev lab/busybox true 2> refusal || echo $?
        docker run --keep --name box --network none lab/busybox sh -c 'id -u; echo >> /count; wc -l < /count'
        sdocker start -a box; sdocker stop box
        docker rm -f $(docker ps -aq) dev > /dev/null; sdocker ps -a --format '{{.Names}}'
    """)
    assert lines == ["125", "0", "1", "0", "2", "box", "dev"] and "start -ai dev" in user.read("refusal")
