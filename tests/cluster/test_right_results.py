"""Jobs that could end with 0 after doing something else than was asked."""

import os

import pytest
from lab import nodes, overrides

SRUN = "srun --container-image=lab/busybox"
# It prints the part's label, which shell it has, and which of /a and /b are there.
WHERE = "sh -c 'echo {} $(readlink /bin/sh) $(test -d /dev/.sdocker || echo host) $(ls -d /a /b 2> /dev/null)'"
ONE, TWO = WHERE.format(1), WHERE.format(2)
BUSYBOX, DEBIAN = "--container-image=lab/busybox --container-mounts=.:/a", "--container-image=lab/debian"


def lines(text):
    return sorted(text.splitlines())


def test_each_part_of_a_heterogeneous_step_has_its_own_options(users):
    user = users("user1", "ON=")
    both = f"-N1 {BUSYBOX} {ONE} : -N1 {DEBIAN} --container-mounts=.:/b {TWO}"
    assert lines(user.out(f"srun --export=NONE {both}")) == ["1 busybox /a", "2 dash /b"]
    assert lines(user.out(f"salloc -N2 srun {both}")) == ["1 busybox /a", "2 dash /b"]
    backwards = f"--het-group 1 {BUSYBOX} {ONE} : --het-group=0 {DEBIAN} {TWO}"
    assert lines(user.out(f"salloc -wnode1 : -wnode2 srun {backwards}")) == ["1 busybox /a", "2 dash"]
    assert lines(user.out(f"srun {ONE} : {BUSYBOX} {TWO}")) == ["1 dash host", "2 busybox /a"]
    assert lines(user.out(f"srun {BUSYBOX} {ONE} : --container-mounts=.:/b {TWO}")) == ["1 busybox /a", "2 busybox /b"]
    done = user.run(f"sbatch {BUSYBOX} : {DEBIAN} --wrap=true")
    assert done.returncode and "only a job's first part" in done.stderr


def test_variables_hold_without_export_and_options_win_over_them(user):
    forms = "PYXIS_CONTAINER_IMAGE=lab/busybox PYXIS_CONTAINER_MOUNTS=.:/a"
    assert user.out(f"{forms} srun --export=NONE {ONE}") == "1 busybox /a"
    assert user.out(f"{forms} salloc env -u PYXIS_CONTAINER_IMAGE srun {ONE}") == "1 dash host"
    assert "Read-only" in user.run(f"PYXIS_CONTAINER_WRITABLE=1 {SRUN} --container-readonly touch /x").stderr
    user.out(f"PYXIS_CONTAINER_READONLY=1 {SRUN} --container-writable touch /x")


def test_master_addr_is_rank_zeros_node(users):
    user = users("user1", "ON=")
    # The ranks wait for each other, as PyTorch's do. Slurm can't say where a part ran once it has ended.
    meet = "touch rank$RANK; until [ -e rank0 -a -e rank1 ]; do sleep 0.1; done"
    show = f"sdocker run lab/busybox sh -c 'echo $RANK $(hostname) $MASTER_ADDR; {meet}'"
    user.write("hosts", "node2\nnode1\n")
    for line in (
        f"SLURM_HOSTFILE=hosts srun -n2 --distribution=arbitrary {show}",
        f"salloc -N2 srun -n2 -w node2,node1 --distribution=arbitrary {show}",
        f"srun -wnode2 {show} : -wnode1 {show}",
        f"salloc -N2 srun -N1 -wnode2 {show} : -N1 -wnode1 {show}",
    ):
        assert lines(user.out(f"rm -f rank?; {line}")) == ["0 node2 node2", "1 node1 node2"], line
    on_host = "sh -c 'until [ -e done ]; do sleep 0.1; done'"
    line = f"srun -wnode1 {on_host} : -wnode2 {BUSYBOX} sh -c 'echo $MASTER_ADDR; touch /a/done'"
    assert user.out(line) == "node1"
    assert "rank 0 runs on node2" in user.run(f"salloc -N2 mpirun --map-by seq --hostfile hosts {show}").stderr


def test_a_join_refuses_what_it_cannot_have(user):
    job = user.out("salloc --no-shell -n2 2>&1 | grep -o 'allocation [0-9]*'").split()[-1]
    step = f"srun --jobid={job} -n1 --overlap --container-name=c"
    user.start(f"{step} {BUSYBOX} sh -c 'echo up; sleep 600'").expect("up")
    assert user.out(f"{step} {BUSYBOX} {ONE}") == "1 busybox /a"
    for option, words in {
        "unshare=net": "a network of its own",
        "unshare=uts": "a host name",
        "readonly": "read-only",
        "mounts=.:/b": "mounted writable at /b",
        "mount-home": "mounted writable at /home/user1",
    }.items():
        user.refused(f"{step} --container-{option} true", words, "c:no_exec")
    assert user.out(f"{step}:no_exec --container-unshare=net ls /sys/class/net") == "lo"


def test_a_join_refuses_to_be_without_a_home_that_is_mounted(user):
    job = user.out("salloc --no-shell -n2 2>&1 | grep -o 'allocation [0-9]*'").split()[-1]
    step, wait = f"srun --jobid={job} -n1 --overlap --container-name", "sh -c 'echo up; sleep 600'"
    user.write("mine", "here")
    look = f"sh -c 'cat {user.directory}/mine 2> /dev/null; true'"
    for name, options in {
        "home": "--container-mount-home",
        "root": "--container-mount-home --container-remap-root",
        "part": "--container-mounts=$PWD",
    }.items():
        user.start(f"{step}={name} --container-image=lab/busybox {options} {wait}").expect("up")
    assert user.out(f"{step}=home {look}") == "here"
    for name in ("home", "root"):
        user.refused(f"{step}={name} --no-container-mount-home true", "your home unmounted", f"{name}:no_exec")
    assert user.out(f"{step}=home:no_exec --no-container-mount-home {look}") == ""
    assert user.out(f"{step}=home --no-container-mount-home --container-mounts=$HOME {look}") == "here"
    assert user.out(f"{step}=part --no-container-mount-home {look}") == "here"


def test_umount_takes_a_mount_away(user):
    look = f"sh -c 'ls -d {user.directory} /site/passwd 2> /dev/null; true'"
    with overrides.policy('[mounts]\nsite = [{ source = "/etc", target = "/site" }]'):
        assert len(user.out(f"{SRUN} --container-mount-home {look}").split()) == 2
        assert user.out(f"{SRUN} --container-mount-home --container-mounts=umount:$HOME,umount:/site {look}") == ""
    as_root = f"{SRUN} --container-mount-home --container-remap-root"
    assert user.out(f"{as_root} ls /root") and not user.out(f"{as_root} --container-mounts=umount:$HOME ls /root")
    assert "a part of the one at /a" in user.run(f"srun {BUSYBOX},umount:/a/part true").stderr
    user.out(f"mkdir t; TMPDIR=$PWD/t {SRUN} --container-mounts=umount:$PWD/t mktemp; rmdir t")


@pytest.mark.parametrize("start", ["srun sdocker run lab/debian", "srun --container-image=lab/debian"])
def test_the_time_is_the_tasks(user, start):
    show = "date -d @1000000000 +%H%Z"
    assert user.out(f"{start} sh -c 'rm -rf /usr/share/zoneinfo; {show}'") == "01UTC"
    zones = "for zone in America/New_York :/usr/share/zoneinfo/Asia/Kolkata ABC-3; do TZ=$zone"
    inside = user.job(f"{zones} {start} sh -c 'rm -rf /usr/share/zoneinfo; {show}'; done")
    assert inside == user.out(f"{zones} {show}; done").split() and len({*inside}) == 3
    with overrides.replaced("/etc/localtime", None):
        os.symlink("/usr/share/zoneinfo/Asia/Tokyo", link := nodes.path("node1", "/etc/localtime"))
        assert user.out(f"{start} {show}") == "10JST"
        assert user.out(f"srun sdocker run -v /etc:/etc:ro -v /usr/share:/usr/share lab/debian {show}") == "10JST"
        link.unlink()
        link.write_bytes(nodes.path("node1", "/usr/share/zoneinfo/Asia/Tokyo").read_bytes())
        assert user.out(f"{start} {show}") == "10JST"


def test_no_variable_names_a_path_that_is_missing_inside(user):
    user.out("mkdir scratch; echo topology > topo")
    given = "TMPDIR=$PWD/scratch NCCL_TOPO_FILE=$PWD/topo SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt MINE=/opt"
    show = "sh -ec 'mktemp > /dev/null; echo $(cat $NCCL_TOPO_FILE) ${SSL_CERT_FILE-unset} $MINE'"
    assert user.out(f"{given} {SRUN} {show}; ls scratch | wc -l") == "topology unset /opt\n1"
    with overrides.policy('[mounts]\nroots = ["/srv"]'):
        assert user.out(f"TMPDIR=$PWD/scratch {SRUN} mktemp").startswith(f"{user.directory}/scratch/")


def test_sbatch_from_a_container_inherits_no_stray_options(user):
    options = "--container-mounts=. --container-workdir=$PWD --container-slurm-commands --container-writable"
    assert user.out(f"{SRUN} {options} sbatch -Q --wait -o out --wrap 'echo ran'; cat out").splitlines()[-1:] == ["ran"]
    assert user.read("out") == "ran\n"


def test_a_scripts_own_options_win_over_the_enclosing_jobs(user):
    user.write("inner", f"#!/bin/sh\n#SBATCH --container-image=lab/busybox --container-mounts=.:/b\n{ONE}")
    user.write("plain", f"#!/bin/sh\n{TWO}")
    submit = "sbatch -Q --wait -o one inner; sbatch -Q --wait -o two plain"
    user.out(f"salloc {DEBIAN} --container-mounts=.:/a sh -c '{submit}'")
    assert (user.read("one"), user.read("two")) == ("1 busybox /b\n", "2 dash /a\n")


def test_a_jobs_relative_mounts_stay_where_they_were(user):
    user.out("mkdir sub; touch sub/inner")
    assert user.job("cd /a/sub; srun ls /a/sub", f"{DEBIAN} --container-mounts=.:/a") == ["inner"]


def test_a_script_submitted_from_a_step_is_no_rank(user):
    user.write("job", "#!/bin/sh\necho $SLURM_STEP_NUM_TASKS; sdocker run lab/busybox sh -c 'echo ${RANK-none}'")
    assert user.out("srun sbatch -Q --wait -o out job; cat out") == "1\nnone"


def test_what_ranks_change_is_said(user):
    done = user.run("srun -n2 sdocker run --shm-size 1g lab/busybox true")
    assert done.stderr.count("--shm-size has no effect") == 1
    assert "gets that of node1" in user.run(f"ON=-N2 {SRUN} --container-save=./a.sqsh true").stderr
