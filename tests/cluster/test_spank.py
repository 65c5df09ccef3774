"""pyxis's options on srun, sbatch and salloc."""

import pytest
from lab import driving, nodes, overrides

SRUN = "srun --container-image=lab/busybox"
INSIDE = "sh -c 'readlink /bin/sh'"


def is_old_slurm():
    return nodes.admin("node1", "sinfo", "-V").split()[1] < "23.11"


def test_parity_with_plain_srun(user):
    user.program("probe.c")
    # Two steps of one job differ in their ids and pipes, and in nothing else.
    user.write(
        "steps",
        "srun ./probe native; "
        "srun --container-image=lab/debian --container-mounts=. --container-workdir=$PWD ./probe inside",
    )
    user.out("umask 027; ulimit -Sn 777; salloc --gres=gpu:2 bash -e steps")
    native, inside = (
        sorted(
            line.replace("step_1", "step_0")
            for line in user.read(name).splitlines()
            if not line.startswith(("env", "fd"))
        )
        for name in ("native.0", "inside.0")
    )
    assert inside == native and sum(line.startswith("gpu") for line in native) == 2


def test_the_command_is_looked_up_in_the_image(user):
    with overrides.image(
        "test/only", "mkdir /app; printf '#!/bin/sh\\necho image' > /app/gcc; chmod +x /app/gcc", ["ENV PATH=/app:/bin"]
    ):
        assert (
            user.out("srun --container-image=test/only gcc; srun --container-image=test/only /app/gcc")
            == "image\nimage"
        )
    assert user.run(f"{SRUN} gcc").returncode == 127


def test_image_spellings(user):
    with overrides.image("node1:5000/test/spelled"):
        nodes.admin("node1", "docker", "push", "node1:5000/test/spelled")
        for name in ("node1:5000#test/spelled", "docker://me@node1:5000#test/spelled:latest", "dockerd://lab/busybox"):
            assert user.out(f"ON= srun -w node2 --container-image='{name}' {INSIDE}") == "busybox"


def test_mounts_and_workdir(user):
    user.out("mkdir 'a b' c; echo one > 'a b/f'; echo two > c/f")
    mounts = "--container-mounts='./a b:/one:ro+rprivate,tmpfs:/t' --container-mounts=$PWD/c"
    done = user.run(
        f"{SRUN} --export=NONE {mounts} --container-workdir=/one sh -c 'cat f {user.directory}/c/f; touch /t/x f'"
    )
    assert done.stdout == "one\ntwo\n"
    assert driving.without_sruns_lines(done.stderr).startswith("touch: f: Read-only")
    assert user.out(f"{SRUN} sh -c 'pwd; ls ~'") == "/"
    assert "c" in user.out(f"{SRUN} --container-mount-home ls {user.directory}").split()
    assert "Read-only" in user.run(f"{SRUN} --container-readonly sh -c 'touch /tmp/x && touch /var/x'").stderr


def test_environment_and_entrypoint(user):
    entry = "printf '#!/bin/sh\\necho entry $X; exec \"$@\"' > /entry; chmod +x /entry"
    with overrides.image("test/entry", entry, ["ENV X=image", 'ENTRYPOINT ["/entry"]', "WORKDIR /var"]):
        srun = "X=job Y=job LD_LIBRARY_PATH=/host srun --container-image=test/entry"
        show = "sh -c 'echo $X $Y $LD_LIBRARY_PATH $LANG $PWD'"
        assert user.out(f"{srun} --no-container-entrypoint {show}") == "image job /var"
        assert user.out(f"{srun} --container-entrypoint --container-env=X {show}") == "entry job\njob job /var"


def test_environment_forms(user):
    forms = "PYXIS_CONTAINER_IMAGE=lab/busybox PYXIS_CONTAINER_WORKDIR=/var PYXIS_CONTAINER_MOUNT_HOME=yes"
    assert user.out(f"{forms} srun sh -c 'readlink /bin/sh; pwd; ls -d {user.directory}'").split() == [
        "busybox",
        "/var",
        user.directory,
    ]
    assert user.out(f"{forms} srun --container-workdir=/etc --no-container-mount-home sh -c 'pwd; ls ~'") == "/etc"


def test_sbatch_and_salloc(user):
    job = user.batch(
        "#SBATCH --container-image=lab/debian\n#SBATCH --container-mounts=.\n"
        "ls /dev/.sdocker/shim $SLURM_SUBMIT_DIR/out"
    )
    assert user.wait_job(job).split() == ["/dev/.sdocker/shim", f"{user.directory}/out"]
    assert user.out(f"salloc --container-image=lab/busybox srun {INSIDE}") == "busybox"


def test_pty(user):
    shell = user.terminal("srun --pty --container-image=lab/debian bash --norc")
    shell.expect(r"\$ ")
    shell.type("echo flags=$-; exit 4\n")
    shell.expect(r"flags=\w*m")
    assert shell.finish() == 4


def test_multi_prog(user):
    user.write("ranks", "# Two ranks\n\n0 readlink /bin/sh\n 1\treadlink /bin/ls")
    if is_old_slurm():
        user.refused(f"{SRUN} -n2 --multi-prog ranks", "--multi-prog")
    else:
        assert user.out(f"{SRUN} -n2 --multi-prog ranks") == "busybox\nbusybox"


def test_options_without_an_image_are_ignored_aloud(user):
    done = user.run(f"srun --container-workdir=/x {INSIDE}")
    assert done.stdout == "dash\n" and "ignoring --container-workdir" in done.stderr


@pytest.mark.parametrize(
    "options",
    [
        "--container-image='%s%n$(reboot)'",
        "--container-image=lab/busybox --container-mounts=/missing",
        "--container-image=lab/busybox --container-mounts=$(head -c 100000 /dev/zero | tr '\\0' :)",
        "--container-image=lab/busybox --container-workdir=/missing",
        "--container-image=lab/busybox --export=ALL,PYXIS_CONTAINER_SAVE=/etc/x.sqsh",
        "--container-name=a:b",
        "--container-image=lab/busybox --container-mount-home --no-container-mount-home",
    ],
)
def test_bad_input_fails_the_job_and_drains_no_node(user, options):
    user.refused(f"srun {options} true")
    assert "sdocker: error" in user.wait_job(user.batch("true", options))


def test_unshare(user):
    show = "readlink /proc/self/ns/net /proc/self/ns/uts"
    options = "--container-image=lab/debian --container-unshare=net,uts --no-container-remap-root"
    assert not {*user.out(f"srun {options} {show}").split()} & {*user.out(show).split()}


def test_forged_option_variables_drain_no_node(user):
    assert user.run("srun --container-image= true").returncode != 0
    forged = "--export=ALL,_SLURM_SPANK_OPTION_sdocker_container_image=,SDOCKER_SPANK_IMAGE=x"
    assert user.wait_job(user.batch("echo ran", forged)) == "ran\n"


def test_another_prefix(user):
    stack = "/etc/slurm/plugstack.conf.d/sdocker.conf"
    with overrides.reconfigured(stack, lambda text: text.replace("prefix=container", "prefix=docker")):
        assert user.out(f"srun --docker-image=lab/busybox --no-docker-entrypoint {INSIDE}") == "busybox"
        assert user.out(f"PYXIS_CONTAINER_IMAGE=lab/busybox srun {INSIDE}") == "dash"
        assert "unrecognized option" in user.run(f"{SRUN} true").stderr


def test_a_node_that_lacks_the_plugin_runs_nothing_on_the_host(user):
    user.write("ranks", "0 touch ran\n")
    try:
        with overrides.replaced("/etc/slurm/plugstack.conf.d/sdocker.conf", None, "node2"):
            driving.service("restart", "slurmd", node="node2")
            for srun, command in (
                (SRUN, "touch ran"),
                (SRUN, "--multi-prog ranks"),
                ("PYXIS_CONTAINER_IMAGE=lab/busybox srun", "touch ran"),
            ):
                done = user.run(f"ON= {srun} -w node2 {command}")
                assert done.returncode and "plugin-is-missing-on-this-node" in done.stderr
            job = user.batch("#SBATCH --container-image=lab/busybox\ntouch ran", "-w node2")
            assert "plugin-is-missing-on-this-node" in user.wait_job(job)
            assert not (user.files / "ran").exists()
            assert user.wait_job(user.batch("hostname", "-w node2")).endswith("\nnode2\n")
            assert user.out(f"ON= srun -w node2 {INSIDE}") == "dash"
    finally:
        driving.cancel_jobs()
        driving.service("restart", "slurmd", node="node2")


def test_sbatchs_guard_reaches_neither_the_script_nor_a_task_epilog(user):
    user.write("start", "echo sourced")
    options = "--container-image=lab/debian --container-mounts=."
    user.write("epilog", f"#!/bin/bash\necho ran > {user.directory}/epilog.out", 0o755)
    with overrides.reconfigured("/etc/slurm/slurm.conf", lambda text: f"{text}TaskEpilog={user.directory}/epilog\n"):
        assert user.job("echo ${BASH_ENV-unset}", options) == ["unset"]
    assert user.read("epilog.out") == "ran\n"
    user.setup += "\nexport BASH_ENV=$PWD/start"
    assert user.job("echo $BASH_ENV", options) == ["sourced", f"{user.directory}/start"]


def test_what_pyxis_takes_from_the_job(user):
    script = f"""
    srun sh -c 'echo staged > /dev/shm/$SLURM_JOB_ID'
    {SRUN} sh -c 'cat /dev/shm/$SLURM_JOB_ID; rm /dev/shm/$SLURM_JOB_ID'
    export PYXIS_CONTAINER_WRITABLE=0
    {SRUN} sh -c 'touch /var/x 2>&1 | grep -o Read-only'
    {SRUN} --container-writable touch /var/x
    for choice in all 1 none; do
        NVIDIA_VISIBLE_DEVICES=$choice {SRUN} sh -c 'echo $(ls /dev | grep "nvidia[0-9]")'
    done
    """
    assert user.job(script, "--gres=gpu:2") == ["staged", "Read-only", "nvidia0 nvidia2", "nvidia0", ""]
