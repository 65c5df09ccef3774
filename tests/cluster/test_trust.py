"""A container can do nothing that its caller could not. Each guard has a control that shows the fault without it."""

import contextlib
import json
import shlex

import pytest
from lab import cgroups, cleanup, driving, nodes, overrides, versions

RUN = "srun sdocker run"
PLAIN = "docker run --rm -u 2003:2003 --cap-drop ALL --security-opt no-new-privileges"


def forge(user, request, handles=(), command="true", launch="srun"):
    user.program("forge.py")
    arguments = shlex.join([json.dumps({"image": "lab/debian", **request}), json.dumps(handles)])
    return user.run(f"{launch} /opt/sdocker/bin/python forge.py {arguments} {command}")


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
def test_a_cgroup_that_only_looks_like_slurms(user, root, owner):
    top = "/sys/fs/cgroup/mine" if cgroups.is_v2() else "/sys/fs/cgroup/freezer/mine"
    leaf = top + (
        "/slurmstepd.scope/job_99999/step_0/user/task_0" if cgroups.is_v2() else "/slurm/uid_2001/job_99999/step_0"
    )
    with on_node(root, f"mkdir -p {leaf}; chown {owner} {top}", f"find {top} -depth -type d -exec rmdir {{}} +"):
        ask = "CUDA_VISIBLE_DEVICES= setpriv --reuid 2001 --regid 2001 --init-groups sdocker run --dry-run lab/busybox"
        done = root.run(f"cd /; echo $$ > {leaf}/cgroup.procs; {ask}")
    # The control: the same names are believed when root owns them.
    assert ("step 99999.0" in done.stdout, done.returncode) == ((True, 0) if owner == "root" else (False, 125))


def test_claiming_other_gpus_opens_none(user):
    def claim(*minors):
        view = {"task": {"usable_devices": [f"/dev/nvidia{minor}" for minor in minors], "filtered": True}}
        return forge(user, view, command="nvidia-smi -L", launch="srun --gres=gpu:1")

    assert "GPU-1111" in claim(2).stdout
    assert claim(0).stdout == "No devices found.\n"
    assert "has 1 here" in claim(0, 1, 2, 3).stderr


def test_no_docker_field_passes_through(user):
    assert "unknown key HostConfig" in forge(user, {"HostConfig": {"Privileged": True}}).stderr
    assert "must be one of" in forge(user, {"pid": "container:other"}).stderr
    assert "does not allow the network" in forge(user, {"network": "container:other"}).stderr
    assert forge(user, {}, command="id -u").stdout == "2001\n"


def test_a_forged_client_keeps_the_tasks_hard_limits(user):
    done = forge(user, {}, command="bash -c 'ulimit -Hn; ulimit -Ht'", launch="srun prlimit --nofile=300 --cpu=500")
    assert done.stdout.split() == ["300", "500"]


def test_the_handle_counts_not_the_path(user):
    request = {"mounts": [{"kind": "bind", "source": user.directory, "target": "/x"}]}
    with overrides.policy('[mounts]\nroots = ["/home"]'):
        assert "does not allow mounting /etc" in forge(user, request, ["/etc"]).stderr
        assert "not an O_PATH" in forge(user, request, [f"<{user.directory}"]).stderr
        assert forge(user, request, [user.directory], "ls /x").stdout == "forge.py\n"


def test_a_closed_parent_directory_stays_closed(user, docker, root):
    with on_node(root, "mkdir -p /closed/open; echo secret > /closed/open/f; chmod 700 /closed", "rm -r /closed"):
        assert docker.out(f"{PLAIN} -v /closed/open:/x lab/busybox cat /x/f") == "secret"
        user.refused(f"{RUN} -v /closed/open:/x lab/busybox cat /x/f", "Permission denied")


def test_root_creates_nothing_in_a_users_mount(user, docker, root):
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
        user.refused(f"{RUN} -v /etc/hostname:/magic/f test/links true", "/proc")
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


@pytest.mark.parametrize("volume", ["/v", "/a/b/v", "/a/b/c/d/v"])
def test_an_image_cannot_replace_the_shim(user, direct, volume):
    with overrides.image("test/cover", f"mkdir -p /a/b/c/d; ln -s /dev/.sdocker {volume}", [f"VOLUME {volume}"]):
        assert "Uid:\t2001" in user.out(f"{RUN} test/cover /dev/.sdocker/shim report")
    with overrides.image("test/volume", changes=["VOLUME /dev/.sdocker"]):
        direct.refused(f"{RUN} test/volume true", "declares a volume")


def test_a_nested_volume_runs_no_false_shim(user, docker):
    false = r"mkdir -p /a/b/c/d /files/dev/.sdocker; ln -s /dev/.sdocker /a/b/c/d/v; cd /files/dev/.sdocker; "
    false += r"printf '#!/bin/sh\necho false shim' > shim; chmod 755 shim; tar -cC /files dev > /dev.tar"
    with overrides.image("test/parts", false):
        # `docker cp` can put files below /dev, which a running container can't.
        docker.out(
            "c=$(docker create test/parts); docker cp $c:/dev.tar .; docker cp - $c:/ < dev.tar; "
            "docker commit -c 'VOLUME /a /a/b/c/d/v' $c test/nested; docker rm $c"
        )
        try:
            control = "docker run --rm -v /bin/true:/dev/.sdocker/shim test/nested /dev/.sdocker/shim"
            assert "false shim" in docker.run(control).stdout
            assert "Uid:\t2001" in user.out(f"{RUN} test/nested /dev/.sdocker/shim report")
        finally:
            cleanup.settle()
            docker.out("docker rmi test/nested")


def test_an_images_links_make_root_create_nothing_in_dev_shm(user, docker):
    made = nodes.path("node1", "/dev/shm/made-by-root")
    with overrides.image("test/shm", "ln -sf /dev/shm/made-by-root /etc/group"):
        user.run(f"{RUN} --ipc host test/shm true")
        assert not made.exists()
        # Docker 20.10 mounts /dev/shm after /etc/group, and so has no such fault.
        if versions.docker_version() >= (21, 0):
            docker.run(f"{PLAIN} --ipc host -v /etc/group:/etc/group test/shm true")
            made.unlink()


def test_a_fifo_for_passwd_does_not_hang_docker(user):
    with overrides.image("test/fifo", "mkfifo /fifo; ln -sf /fifo /etc/passwd"):
        assert user.out(f"{RUN} test/fifo id -un") == "user1"


def test_low_ports_stay_closed_on_a_bridge(user, docker):
    listen = "lab/busybox timeout 1 nc -l -p 700"
    assert "Permission denied" not in docker.run(f"{PLAIN} --init {listen}").stderr
    assert "Permission denied" in user.run(f"{RUN} --network bridge {listen}").stderr


def test_the_shim_cannot_be_read_or_traced(user):
    script = "cat /dev/.sdocker/shim; cat /proc/1/mem; ls /proc/1/fd; ls /proc/$PPID/fd; ls /proc/$$/fd >/dev/null"
    assert user.run(f"{RUN} lab/busybox sh -c '{script}'").stderr.count("Permission denied") == 4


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


def test_root_joins_no_namespace_of_a_users(user):
    assert user.out("srun unshare --user --map-current-user --mount echo allowed") == "allowed"
    user.refused("srun unshare --user --map-current-user --mount sdocker run lab/busybox true", "user namespaces")


def test_a_label_does_not_make_a_container_sdockers(user, docker):
    docker.out("docker run --detach --name innocent --label sdocker.job=1 lab/busybox sleep 600")
    docker.out("docker create --name sdocker-1-0123456789ab --label sdocker.job=1 lab/busybox")
    try:
        driving.service("restart", "sdockerd")
        driving.until(lambda: cleanup.containers() == ["innocent"], "only the stray to be reaped")
    finally:
        docker.out("docker rm --force innocent")


def test_containers_are_capped_for_each_user(user, other):
    with overrides.policy("[limits]\ncontainers_per_user = 1"):
        user.start(f"{RUN} lab/busybox sh -c 'echo up; cat'").expect("up")
        user.refused(f"{RUN} lab/busybox true", "the site's limit")
        assert other.out(f"{RUN} lab/busybox whoami") == "user2"


def test_free_space_floor(user):
    with overrides.policy('[images]\nmin_free_space = "1000t"'):
        user.refused(f"{RUN} lab/busybox true", "/var/lib/docker", "free")
        user.refused(f"{RUN} node1:5000/any true", "/var/lib/docker", "free")


def test_variables_never_reach_docker(user):
    user.start(f"{RUN} -e TOKEN=hush lab/busybox sh -c 'echo $TOKEN; cat'").expect("hush")
    assert "hush" not in nodes.admin(
        "node1", "sh", "-c", "docker inspect $(docker ps -q); cat /var/lib/sdocker/containers/*"
    )


@pytest.mark.parametrize("command", ["images", "ps", "pull lab/busybox", "version", "tag lab/busybox mine"])
def test_every_request_passes_the_check_of_its_caller(user, command):
    done = user.run(f"srun unshare -Ur sdocker {command}")
    assert done.returncode and "user namespaces" in done.stderr, done.stdout


def test_a_list_of_names_has_a_limit_and_each_counts_once(user):
    script = """
        sdocker run -d --name a --label big=$(printf %030000d 0) lab/busybox sleep 600 > id
        sdocker stats --no-stream --format '{{.Name}}' $(yes a | head -n 1000)
        sdocker stats --no-stream $(yes a | head -n 3000) 2>&1 || true
    """
    first, refusal, hint = user.job(script)
    assert first == "a" and "3000 names, and the limit is 1000" in refusal and "fewer" in hint
