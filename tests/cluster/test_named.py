"""pyxis's --container-name and --container-save, and .sqsh files."""

import pytest
from lab import driving, overrides, versions

ERROR = "2>&1 | grep -o 'sdocker: error: .*' || true"


def test_files_last_between_steps_with_other_mounts(user):
    script = f"""
    mkdir a b; echo A > a/f; echo B > b/f
    srun -n1 --container-image=lab/busybox --container-name=c --container-mounts=./a:/m sh -c 'cp /m/f /tmp/first'
    srun -n2 --container-name=c --container-mounts=./b:/m sh -c 'cat /tmp/first /m/f > /tmp/$SLURM_PROCID'
    srun -n1 --container-name=c --container-mounts=./b:/bin/sh true {ERROR}
    srun -n1 --container-name=c --container-image=lab/debian true {ERROR}
    srun -n1 --container-name=c --container-image=lab/busybox --container-remap-root sh -c 'cat /tmp/1; touch /bin/new'
    srun -n1 --container-name=c ls /bin/new
    srun -n1 --container-name=c:create --container-image=lab/busybox true {ERROR}
    srun -n1 --container-name=c:exec true {ERROR}
    sdocker ps -a --format '{{{{.Names}}}}'
    """
    bad_mount, other_image, *lines, taken, not_running, listed = user.job(script, "-n2")
    assert "/bin/sh" in bad_mount and lines == ["A", "B", "/bin/new"] and listed == "c"
    assert "made from docker.io/lab/busybox:latest, so it can't run docker.io/lab/debian:latest" in other_image
    assert "already in use" in taken and "no running container" in not_running
    user.refused("srun --container-name=c true", "no container named c", "one job")


def test_a_running_container_is_joined(user):
    script = """
    srun() { command srun --overlap "$@"; }
    srun --container-image=lab/busybox --container-name=c --container-mounts=. --container-workdir=$PWD \\
        sh -c 'echo first > /tmp/f; touch up; until [ -e joined ]; do sleep 0.1; done' & first=$!
    until [ -e up ]; do sleep 0.1; done
    srun --container-name=$SLURM_JOB_ID.0 cat /tmp/f
    srun --container-name=c --container-image=lab/debian true 2>&1 | grep -c 'was made from' || true
    srun --container-name=c:no_exec --container-mounts=/etc:/e sh -c 'grep -q first /tmp/f && cat /e/hostname'
    srun --container-name=c --container-save=c.sqsh true 2>&1 | grep -c 'another step' || true
    srun --container-name=c:exec sh -c 'touch joined; until [ -e go ]; do sleep 0.1; done; sleep 1; echo stayed' &
    wait $first; touch go; wait $!
    """
    assert user.job(script) == ["first", "1", "node1", "1", "stayed"]


def test_ranks_in_containers_of_their_own_have_one_names_files(user):
    script = """
    srun --gpus-per-task=1 --container-image=lab/busybox --container-name=c --container-save=./c.sqsh \\
        sh -c 'touch /$SLURM_PROCID; until [ -e /0 -a -e /1 ]; do sleep 0.1; done
            sleep $SLURM_PROCID; touch /end$SLURM_PROCID'
    srun -n1 --container-name=c sh -c 'ls /end*; kill -9 $$' || true
    srun -n1 --container-name=c sh -c 'ls /end*'
    sdocker run ./c.sqsh sh -c 'ls /end*'
    """
    assert user.job(script, "-n2 --gres=gpu:2") == ["/end0", "/end1"] * 3


def test_save_and_run_the_file_on_another_node(user):
    changes = ["ENV X='a b'", "WORKDIR /var", 'ENTRYPOINT ["echo", "it\'s"]', 'CMD ["default"]']
    with overrides.image("test/saved", changes=changes):
        touch = "sh -c 'sleep $SLURM_PROCID; echo rank > /bin/$SLURM_PROCID'"
        user.out(f"srun -n2 --container-image=test/saved --container-remap-root --container-save=my.sqsh {touch}")
    assert [path.name for path in user.files.iterdir()] == ["my.sqsh"]
    assert user.out("unsquashfs -cat my.sqsh bin/1") == "rank"
    first = user.run(
        "ON= srun -w node2 -n4 --container-image=./my.sqsh sh -c 'cat /bin/0 /bin/1 > /dev/null; echo $X $PWD'"
    )
    assert first.stdout == "a b /var\n" * 4 and first.stderr == ""
    again = user.run("ON= srun -w node2 sdocker run my.sqsh")
    assert (again.stdout, again.stderr) == ("it's default\n", "")


@pytest.mark.parametrize(
    ("late", "options"),
    [(0, ""), (1, ""), (0, "--gpus-per-task=1"), (1, "--gpus-per-task=1"), (1, "--container-name=c")],
)
def test_a_save_has_the_files_of_a_rank_that_starts_after_the_other_has_ended(user, late, options):
    prolog = f"[ $SLURM_PROCID != {late} ] || {{ until [ -e ran ]; do sleep 0.1; done; sleep 2; }}"
    user.write("late", f"#!/bin/sh\n{prolog}", 0o755)
    script = f"""
    srun {options} --task-prolog=$PWD/late --container-image=lab/busybox --container-mounts=.:/here \\
        --container-save=./my.sqsh sh -c 'touch /rank$SLURM_PROCID /here/ran'
    unsquashfs -l my.sqsh | grep -o 'rank.$'
    while sdocker ps -a --format '{{{{.Names}}}}' | grep -q job; do sleep 0.1; done
    """
    assert user.job(script, "-n2 --gres=gpu:2") == ["rank0", "rank1"]


@pytest.mark.parametrize("signal", ["USR1", "TERM"])
def test_a_waiting_save_outlasts_a_signal_and_a_restart_of_sdockerd(user, root, signal):
    user.write("rank", f"trap 'touch /signalled; exit' {signal}; touch /here/up; while sleep 0.1; do :; done")
    options = "--container-image=lab/busybox --container-mounts=.:/here --container-save=./my.sqsh"
    job = user.start(f"srun -n2 -J saving {options} sh -c '[ $SLURM_PROCID = 0 ] || exec sh /here/rank'")
    driving.until((user.files / "up").exists, "the second rank")
    driving.until(lambda: root.run("pgrep -u user1 -f save-container").stdout, "the first rank to end")
    # For it to ask sdockerd.
    user.out("sleep 1")
    driving.service("restart", "sdockerd")
    user.out(f"scancel --signal={signal} --name=saving")
    assert job.finish() == 0, job.seen
    assert user.out("unsquashfs -l my.sqsh | grep -c /signalled$") == "1"


def test_a_save_has_the_files_of_ranks_with_other_commands(user):
    versions.require_slurm("23.11", "--multi-prog in a container")
    user.write("ranks", "0 touch /rank0\n1 touch /rank1\n")
    user.out("srun -n2 --container-image=lab/busybox --container-save=./my.sqsh --multi-prog ranks")
    assert user.out("unsquashfs -l my.sqsh | grep -o 'rank.$'").split() == ["rank0", "rank1"]


def test_a_save_does_not_wait_for_what_is_no_task(user):
    user.write("daemon", "#!/bin/sh\nsetsid sleep 600 < /dev/null > /dev/null 2>&1 &", 0o755)
    options = "--task-prolog=$PWD/daemon --container-slurm-commands --container-save=./my.sqsh"
    user.out(f"srun -n2 --container-image=lab/busybox {options} touch /made")
    assert user.out("unsquashfs -l my.sqsh | grep -c /made$") == "1"


def test_install_save_and_install_more(user):
    step = "srun --container-remap-root --container-save=./my.sqsh --container-image"
    user.out(f"{step}=lab/debian touch /first; {step}=./my.sqsh touch /second")
    assert user.out("srun sdocker run my.sqsh ls /first /second").split() == ["/first", "/second"]
    assert user.out("sdocker tag my.sqsh kept; sdocker rmi my.sqsh") == f"Untagged: {user.directory}/my.sqsh"
    assert user.out("sdocker rmi kept > /dev/null; sdocker load -i my.sqsh; sdocker image prune").count("Untagged") == 1


def test_a_failed_save_fails_the_step(user, root):
    save = "srun --container-image=lab/busybox --container-save"
    user.refused(f"{save}=/etc/my.sqsh echo ran", "/etc")
    root.out(
        "mkdir /small; mount -t tmpfs -o size=64k,mode=777 t /small; echo old > /small/my.sqsh; chmod 666 /small/*"
    )
    try:
        user.refused(f"{save}=/small/my.sqsh true", "can't save /small/my.sqsh")
        assert user.out("ls -A /small; cat /small/my.sqsh") == "my.sqsh\nold"
    finally:
        root.out("umount /small; rmdir /small")
    assert user.run(f"{save}=my.sqsh sh -c 'exit 3'").returncode == 3 and (user.files / "my.sqsh").exists()


def test_a_sqsh_in_enroots_form(user, other):
    script = r"""
    mkdir -p tree/{bin,etc,app}; cp $(which busybox) tree/bin; ln -s busybox tree/bin/sh; echo 1 > tree/version
    printf 'PATH=/bin\nX=one two\n' > tree/etc/environment
    printf 'mkdir -p "/app" 2> /dev/null\ncd "/app" && unset OLDPWD || exit 1\n' > tree/etc/rc
    mksquashfs tree /home/project/$1 -all-root -noappend -quiet -no-progress
    """
    name = f"{user.files.name}.sqsh"
    user.write("make", script)
    run = f"srun --container-image=/home/project/{name} sh -c 'read v < /version; echo $v $X $PWD'"
    try:
        assert user.out(f"bash -e make {name}; {run}") == "1 one two /app"
        assert user.out(f"rm -r tree; sed -i 's/echo 1/echo 2/' make; bash -e make {name}; {run}") == "2 one two /app"
        other.refused(run, "Permission denied")
        user.refused(
            f"head -c 5000 /home/project/{name} > cut.sqsh; srun --container-image=./cut.sqsh true", "cut.sqsh"
        )
    finally:
        user.out(f"rm /home/project/{name}")
