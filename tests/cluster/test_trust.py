"""A container can do nothing that its caller could not. Each guard has a control that shows the fault without it."""

import contextlib
import json

import pytest
from lab import cgroups, cleanup, driving, nodes, overrides, versions

RUN = "srun sdocker run"
PLAIN = "docker run --rm -u 2003:2003 --cap-drop ALL --security-opt no-new-privileges"


@contextlib.contextmanager
def on_node(root, setup, undo):
    root.out(setup)
    try:
        yield
    finally:
        root.out(undo)


def test_no_privileges(anyone):
    status = dict(
        line.split(":\t")
        for line in anyone.out(f"{RUN} lab/busybox grep -E '^(Cap|NoNew|Seccomp:)' /proc/self/status").splitlines()
    )
    assert {int(status[key], 16) for key in ("CapInh", "CapPrm", "CapEff", "CapAmb")} == {0}
    assert status["NoNewPrivs"] == "1"


def test_slurm_variables_prove_nothing(user, other):
    job = other.start("srun --gres=gpu:1 sh -c 'echo $SLURM_JOB_ID.; sleep 600'").expect(r"(\d+)\.")[1]
    claim = f"env SLURM_JOB_ID={job} SLURM_STEP_ID=0 SLURM_JOB_UID=2002 CUDA_VISIBLE_DEVICES=0"
    user.refused(f"{claim} sdocker run lab/busybox true", "no step")
    plan = json.loads(user.out(f"srun {claim} sdocker run --dry-run --json lab/busybox"))
    assert plan["job"] != int(job) and plan["user"]["uid"] == 2001 and plan["gpus"] == []


@pytest.mark.parametrize("owner", ["user1", "root"])
def test_a_cgroup_that_only_looks_like_slurms(root, owner):
    top = "/sys/fs/cgroup/mine" if cgroups.is_v2() else "/sys/fs/cgroup/freezer/mine"
    leaf = top + (
        "/slurmstepd.scope/job_99999/step_0/user/task_0" if cgroups.is_v2() else "/slurm/uid_2001/job_99999/step_0"
    )
    with on_node(root, f"mkdir -p {leaf}; chown {owner} {top}", f"find {top} -depth -type d -exec rmdir {{}} +"):
        look = "from slurm_docker.slurm import cgroups as c; print(c.locate(c.of_process($$)))"
        found = root.out(f'echo $$ > {leaf}/cgroup.procs; /opt/sdocker/bin/python -c "{look}"')
    # The control: the same names are believed when root owns them.
    assert ("job=99999" in found) == (owner == "root")


def test_a_closed_parent_directory_stays_closed(user, docker, root):
    with on_node(root, "mkdir -p /closed/open; echo secret > /closed/open/f; chmod 700 /closed", "rm -r /closed"):
        assert docker.out(f"{PLAIN} -v /closed/open:/x lab/busybox cat /x/f") == "secret"
        user.refused(f"{RUN} -v /closed/open:/x lab/busybox cat /x/f", "Permission denied")


def test_no_target_is_created_where_the_user_cannot_write(user, docker, root):
    made = nodes.path("node1", "/guarded/nologin")
    with on_node(root, "mkdir /guarded", "rm -r /guarded"):
        user.refused(f"{RUN} -v /guarded:/a -v /etc/hostname:/a/nologin lab/busybox true", "/a/nologin")
        user.refused(f"{RUN} -v /guarded:/a -w /a/nologin lab/busybox true", "/a/nologin")
        with overrides.image("test/link", "ln -s /a /via"):
            user.refused(f"{RUN} -v /guarded:/a -v /etc/hostname:/via/nologin test/link true", "/via/nologin")
        assert not made.exists()
        docker.out(f"{PLAIN} -v /guarded:/a -v /etc/hostname:/a/nologin lab/busybox true")
        assert made.exists()


def test_targets_resolve_inside_the_container(user):
    with overrides.image("test/links", "ln -s ../../../../../escaped /up; ln -s /proc/1/root /magic; ln -s /dev /d"):
        assert user.out(f"{RUN} -v /etc/hostname:/up/f test/links cat /escaped/f") == "node1"
        assert user.out(f"{RUN} -v /etc/hostname:/magic/escaped test/links cat /escaped") == "node1"
        user.refused(f"{RUN} --pid host -v /etc/hostname:/magic/escaped test/links true", "/magic")
        user.refused(f"{RUN} -v .:/d test/links true", "/dev")
    assert not nodes.path("node1", "/escaped").exists()


def test_mount_flags_are_only_added_and_nothing_propagates(user, root):
    setup = (
        "mkdir -p /outer; mount -t tmpfs -o noexec,mode=777 t /outer; "
        "mkdir /outer/{inner,over}; mount -t tmpfs -o ro t /outer/inner"
    )
    with on_node(root, setup, "umount -R /outer; rmdir /outer"):
        job = user.start(
            f"{RUN} -v /outer:/o:rw -v .:/o/over lab/busybox sh -c 'grep \" /o\" /proc/self/mountinfo; echo end; cat'"
        )
        job.expect("end")
        mounts = {line.split()[4]: line for line in job.seen.splitlines()[:-1]}
        assert "noexec" in mounts["/o"] and " ro," in mounts["/o/inner"]
        assert all("nosuid,nodev" in line and "shared:" not in line for line in mounts.values())
        assert "/outer/over" not in root.out("cat /proc/self/mountinfo")
        assert job.finish() == 0
        cleanup.settle()
        assert "shared:" in root.out("grep /outer/inner /proc/self/mountinfo")


def test_an_images_device_files_are_dead(user, docker):
    nodes_in_image = "mknod -m 666 /zero c 1 5; mkdir /v; mknod -m 666 /v/zero c 1 5"
    with overrides.image("test/devices", nodes_in_image, ["VOLUME /v"]):
        for path in ("/zero", "/v/zero"):
            assert docker.out(f"{PLAIN} test/devices od -An -N1 {path}") == "000000"
            assert "Permission denied" in user.run(f"{RUN} test/devices od -An -N1 {path}").stderr


def test_an_images_group_file_cannot_add_groups(user, docker):
    with overrides.image("test/groups", "echo 3001:x:6: >> /etc/group"):
        assert docker.out(f"{PLAIN} --group-add 3001 test/groups id -G") == "2003 6"
        assert user.out(f"{RUN} test/groups id -G") == "2001 3001"


def test_an_image_cannot_replace_the_shim(user, direct):
    links = "mkdir -p /a/b/c/d; for v in /v /a/b/v /a/b/c/d/v; do ln -s /dev/.sdocker $v; done"
    with overrides.image("test/cover", links, ["VOLUME /v /a/b/v /a/b/c/d/v /dev/.sdocker"]):
        assert "Uid:\t2001" in user.out(f"{RUN} test/cover /dev/.sdocker/shim report")
    with overrides.image("test/volume", changes=["VOLUME /dev/.sdocker"]):
        direct.refused(f"{RUN} test/volume true", "declares a volume")


def test_the_monitor_and_the_first_process_cannot_be_traced(either):
    script = "cat /proc/1/mem; ls /proc/1/fd; ls /proc/$PPID/fd; ls /proc/$$/fd >/dev/null"
    assert either.run(f"{RUN} lab/busybox sh -c '{script}'").stderr.count("Permission denied") == 3


def test_cdi_does_not_open_a_closed_device(user, docker, root):
    versions.require_cdi()
    spec = json.loads(nodes.path("node1", "/etc/cdi/nvidia.yaml").read_text())
    spec["containerEdits"]["deviceNodes"].append({"path": "/dev/closed"})
    with (
        on_node(root, "mknod -m 600 /dev/closed c 1 5", "rm /dev/closed"),
        overrides.replaced("/etc/cdi/nvidia.yaml", json.dumps(spec)),
    ):
        read = "lab/busybox od -An -N1 /dev/closed"
        driving.until(lambda: docker.run(f"{PLAIN} --device nvidia.com/gpu=0 {read}").returncode == 0, "the control")
        assert "Permission denied" in user.run(f"srun --gres=gpu:1 sdocker run {read}").stderr


def test_host_pid_keeps_hidepid(user, docker, root):
    count = "lab/busybox sh -c 'ps | grep -c [d]ockerd; true'"
    with on_node(root, "mount -o remount,hidepid=2 /proc", "mount -o remount,hidepid=0 /proc"):
        assert docker.out(f"{PLAIN} --pid host {count}") != "0"
        assert user.out(f"{RUN} --pid host {count}") == "0"


def test_a_list_of_names_has_a_limit_and_each_counts_once(user):
    script = """
        sdocker run -d --name a --label big=$(printf %030000d 0) lab/busybox sleep 600 > id
        sdocker stats --no-stream --format '{{.Name}}' $(yes a | head -n 1000)
        sdocker stats --no-stream $(yes a | head -n 3000) 2>&1 || true
    """
    first, refusal, hint = user.job(script)
    assert first == "a" and "3000 names, and the limit is 1000" in refusal and "fewer" in hint


def test_an_images_links_and_fifos_change_nothing_outside(user):
    links = "mkfifo /fifo; ln -sf /fifo /etc/passwd"
    links += "; ln -sf /dev/shm/planted /etc/group"
    with overrides.image("test/links", links):
        assert user.out(f"{RUN} --ipc host test/links sh -c 'id -un; id -gn'").split() == ["user1", "user1"]
    assert not nodes.path("node1", "/dev/shm/planted").exists()


def test_a_container_cannot_undo_a_read_only_mount_or_reach_its_keeper(either):
    either.write("try", """
    for how in 'sh -c' 'unshare -Urm sh -c'; do
        $how 'mount -o remount,bind,rw /ro; umount /ro/.; touch /ro/made' 2> /dev/null
    done
    touch /rw/control
    ls /proc/$1/root/. /proc/$1/cwd/. /proc/$1/fd/3/. 2> /dev/null
    ls -d /run/sdocker /tmp/sdocker-* 2> /dev/null; true
    """)  # fmt: skip
    lines = either.job("""
    mkdir ro rw
    sdocker run lab/busybox true
    keeper=$(ss -Hxlp | grep "sdocker.*/$SLURM_JOB_ID[.]" | grep -om1 'pid=[0-9]*' | cut -c5-)
    ls /proc/$keeper/root/tmp > /dev/null
    for flags in "" "-u 0"; do
        sdocker run $flags --pid host -v ./ro:/ro:ro -v ./rw:/rw lab/debian sh try $keeper
    done
    ls ro rw
    """)
    assert lines == ["ro:", "", "rw:", "control"]


def test_a_mount_of_a_wider_directory_holds_no_socket_of_sdockers(either):
    places = "/tmp /var/tmp /run/sdocker /var/cache/sdocker"
    either.write("count", f"find {places} -type s -path '*sdocker*' 2> /dev/null | wc -l")
    lines = either.job("""
    eval "$(sdocker as-docker ./bin)"; socket=${DOCKER_HOST#unix://}
    wide="-v /tmp:/tmp -v /run:/run -v /var:/var -v $PWD/count:/count"
    sh count
    docker run --rm $wide lab/busybox sh /count
    docker run --rm --cap-add SYS_ADMIN $wide lab/busybox sh -c "umount -l /tmp/sdocker-$UID /run/sdocker; sh /count"
    sdocker run $wide lab/busybox sh /count
    sdocker as-apptainer apptainer exec docker-daemon:lab/busybox sh count
    docker run --rm $wide -v $socket:$socket lab/busybox sh /count
    """)
    assert int(lines[0]) >= 2
    assert lines[1:] == ["0", "0", "0", "0", "1"]


def test_a_later_mount_is_not_writable_below_a_read_only_one(user, root):
    setup = "mkdir /outer; mount -t tmpfs t /outer; mount --make-shared /outer; mkdir /outer/late"
    with on_node(root, setup, "umount -R /outer; rmdir /outer"):
        script = "echo up; read _; touch /ro/late/ro /rw/late/rw"
        task = user.start(f"{RUN} -v /outer:/ro:ro,rslave -v /outer:/rw:rslave lab/busybox sh -c '{script}'")
        task.expect("up\n")
        root.out("mount -t tmpfs -o mode=777 t /outer/late")
        assert task.finish() == 1 and "won't show later mounts" in task.seen
        assert root.out("ls /outer/late") == "rw"


def test_only_the_jobs_own_processes_can_use_its_keeper(user, other, root):
    user.write("ask.py", """import socket, sys
from slurm_docker.keeper.client import Keeper
from slurm_docker.wire.operations import InspectContainer
connection = socket.socket(socket.AF_UNIX)
connection.connect(sys.argv[1])
print(Keeper(connection=connection).ask(InspectContainer("held")).name)
""")  # fmt: skip
    other.write("ask.py", user.read("ask.py"))
    task = user.start(f"{RUN} --name held lab/busybox sh -c 'touch /made; echo job $SLURM_JOB_ID.; cat'")
    job = task.expect(r"job (\d+)\.")[1]
    address = f"/run/sdocker/keepers/{job}.{user.uid}.{user.uid}"
    ask = f"/opt/sdocker/bin/python ask.py {address}"
    assert user.out(f"srun --jobid={job} --overlap {ask}") == "held"
    for start in ("", "srun"):
        assert "OutsideJob" in user.run(f"{start} {ask}").stderr
    assert "PermissionError" in other.run(ask).stderr
    root.out(f"chmod 666 {address}")
    assert "another user's" in other.run(ask).stderr
    (made,) = user.out(f"ls /var/cache/sdocker/jobs/*-{job}.*/changes/*/upper/made").split()
    assert "Permission denied" in other.run(f"ls {made}").stderr


def test_the_sites_limits_on_containers_and_free_space(user):
    with overrides.policy("[limits]\ncontainers_per_user = 1"):
        script = "sdocker run -d lab/busybox sleep 600 > id; sdocker run lab/busybox true 2>&1 || true"
        assert "the site's limit" in user.job(script)[0]
    with overrides.policy('[images]\nmin_free_space = "1000t"'):
        user.refused(f"{RUN} lab/busybox true", "/var/cache/sdocker", "free")
