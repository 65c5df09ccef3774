"""Squashfs files are mounted by a process of the job's, and never imported."""

import signal

import pytest
from lab import driving, nodes, overrides, versions

SAVE = "srun --container-image=lab/busybox --container-save=./image.sqsh sh -c 'head -c 2000000 /dev/urandom > /late'"


@pytest.fixture
def user(user):
    user.out(SAVE)
    return user


def servers():
    return [*map(int, nodes.admin("node1", "sh", "-c", "pgrep squashfuse || true").split())]


def signal_server(pid, number):
    nodes.admin("node1", "kill", f"-{int(number)}", str(pid))


def test_one_server_in_the_job_serves_all_ranks(user):
    task = user.start("srun -n4 --gpus-per-task=1 sdocker run ./image.sqsh sh -c 'touch /bin/made && echo up; cat'")
    task.expect("^(up\n){4}")
    (server,) = servers()
    assert "/job_" in nodes.path("node1", f"/proc/{server}/cgroup").read_text()
    assert f"Uid:\t{user.uid}\t" in nodes.path("node1", f"/proc/{server}/status").read_text()
    assert task.finish() == 0
    driving.until(lambda: not servers(), "the server to end")


def test_a_trap_can_read_the_image_after_slurms_sigterm(user):
    script = "trap 'sleep 1; md5sum /late > checkpoint; exit' TERM; touch up; while :; do sleep 0.1; done"
    user.write("script", script)
    job = user.batch("exec srun sdocker run ./image.sqsh sh script")
    driving.until(lambda: (user.files / "up").exists(), "the task")
    user.out(f"scancel {job}")
    user.wait_job(job)
    assert user.read("checkpoint").strip() == user.out("srun sdocker run ./image.sqsh md5sum /late")


def test_the_task_ends_with_a_message_if_its_server_dies(user):
    job = user.batch('for end in 600 0; do sdocker run ./image.sqsh sh -c "echo up; sleep $end"; echo status $?; done')
    user.wait_for("up")
    signal_server(*servers(), signal.SIGKILL)
    out = user.wait_job(job)
    assert "squashfuse_ll that serves its image has died" in out and "status 137\nup\nstatus 0" in out


def test_a_server_that_hangs_stalls_only_its_own_job(user, other):
    versions.require_sites_keepers()
    job = user.batch(
        "sdocker run ./image.sqsh echo up; until [ -e go ]; do sleep 0.1; done\n"
        "sdocker run -w /a/b ./image.sqsh md5sum /late"
    )
    user.wait_for("up")
    signal_server(*servers(), signal.SIGSTOP)
    user.write("go", "")
    driving.until(lambda: [*nodes.path("node1", "/var/cache/sdocker/jobs").glob("*/changes/*")], "the second start")
    other.out(SAVE)
    assert other.out("srun sdocker run ./image.sqsh echo free") == "free" and "/late" not in user.read("out")
    user.out(f"scancel {job}")


def test_a_damaged_file_is_refused_by_name(user):
    whole = (user.files / "image.sqsh").read_bytes()
    user.write("short.sqsh", whole[: len(whole) // 2])
    user.write("zeroed.sqsh", whole[:96] + bytes(len(whole) - 96))
    user.refused("srun sdocker run ./short.sqsh true", "short.sqsh", "cut short")
    user.refused("srun sdocker run ./zeroed.sqsh true", "can't use the image", "zeroed.sqsh")


def test_setuid_and_device_files_in_a_file_are_dead(user, root):
    user.out(
        "unsquashfs -q -n -d tree image.sqsh\n"
        "mksquashfs tree armed.sqsh -quiet -no-progress -all-root -p 'zero c 666 0 0 1 5'"
    )
    # Among the ids of a range, setuid programs work unless the user asks otherwise.
    for flags, options in (
        ("", "rw,nosuid,nodev"),
        ("-u 0 --security-opt no-new-privileges", "rw,nosuid,nodev"),
        ("-u 0", "rw,nodev"),
    ):
        lines = user.out(
            f"srun sdocker run {flags} ./armed.sqsh sh -c 'head -c 1 /zero 2>&1; grep \" / \" /proc/mounts'"
        )
        assert "denied" in lines and options in lines
    # The control: it is a device, if root unpacks it.
    assert (
        root.out(
            f"unsquashfs -q -n -d /tmp/armed {user.directory}/armed.sqsh; head -c 1 /tmp/armed/zero; rm -r /tmp/armed"
        )
        == "\0"
    )


def test_without_fuse_a_file_is_unpacked_once_for_the_job(user):
    with overrides.replaced("/dev/fuse", None):
        lines = user.job("for _ in 1 2; do sdocker run ./image.sqsh sh -ec 'rm /late; id -un'; done")
        assert "can't be mounted here" in user.run("sdocker doctor").stdout
    assert lines == ["user1"] * 2 and user.read("errors").count("unpacking") == 1


def test_a_named_container_can_be_saved_over_its_own_file(user):
    lines = user.job("""
    srun --container-image=./image.sqsh --container-name=c --container-save=./image.sqsh --container-remap-root \\
        sh -ec 'echo one > /f; chown 7 /f; rm /late'
    srun --container-name=c sh -c 'cat /f; ls /late || true'
    sdocker run -u 0 ./image.sqsh stat -c %u /f
    """)
    assert lines == ["one", "7"]


def test_a_file_can_still_be_inspected_and_tagged(user):
    script = (
        "sdocker inspect -f '{{.Os}}' ./image.sqsh; sdocker tag ./image.sqsh mine; sdocker rmi ./image.sqsh > /dev/null"
    )
    assert user.job(f"{script}; sdocker run mine ls /late") == ["linux", "/late"]
