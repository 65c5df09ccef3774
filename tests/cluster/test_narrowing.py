"""The flags that take a part of what the task has, and those that ask for more."""

from lab import overrides

HOG = "lab/debian sh -c 'for _ in 1 2; do dd if=/dev/zero of=/dev/null bs=60M count=100 2> /dev/null & done; wait'"
SERVE = "lab/busybox httpd -f -p 8000 -h /site"


def test_cpus_only_narrow_and_spread_out(user):
    script = """
    show="lab/busybox sh -c 'grep Cpus_allowed_list /proc/self/status | cut -f2; exec \\$0 600'"
    own=$(nproc); last=$(grep Cpus_allowed_list /proc/self/status | grep -o '[0-9]*$')
    test "$(sdocker run --cpus 0.5 lab/busybox nproc)" = 1
    test "$(sdocker run --cpus 900 lab/busybox nproc)" = $own
    test "$(eval sdocker run --cpuset-cpus $last,900 $show true)" = $last
    for name in a b; do eval sdocker run -d --name $name --cpus 1 $show sleep > /dev/null; done
    until [ "$(sdocker logs b)" ]; do sleep 0.1; done
    test $own = 1 -o "$(sdocker logs a)" != "$(sdocker logs b)"
    """
    user.job(script, "-c2")
    assert user.read("errors").count("warning") == 2
    user.refused("srun sdocker run --cpuset-cpus 900 lab/busybox true", "none of the task's")


def test_a_container_above_its_memory_is_killed_whole(user):
    killed = user.run(f'srun --mem=400M sh -c "sdocker run -m 100m {HOG}; echo \\$?"')
    assert killed.stdout == "137\n" and "--memory of 100 MiB" in killed.stderr


def test_memory_only_narrows(anyone):
    assert anyone.run(f"srun --mem=400M sdocker run -m 200m {HOG}").returncode == 0
    wider = anyone.run("srun --mem=100M sdocker run -m 4g lab/debian dd if=/dev/zero of=/dev/null bs=300M count=1")
    assert wider.returncode and "more than the task's 100 MiB" in wider.stderr


def test_limits_bind_an_exec_too(either):
    script = """
    sdocker run -d --name c -m 100m --cpus 1 lab/debian sleep 600 > id
    sdocker exec c nproc
    srun sdocker exec c dd if=/dev/zero of=/dev/null bs=200M 2> said || echo $?
    sdocker inspect -f '{{.State.Running}} {{.State.OOMKilled}}' c
    sdocker run lab/busybox sh -c 'cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; :'
    """
    assert either.job(script, "-c2 --mem=512") == ["1", "137", "true true", str(512 << 20)]
    assert "--memory of 100 MiB" in either.read("said")


def test_shared_pages_count_once(user):
    user.program("sharing.c")
    script = """
    sdocker run --name fits -m 150m lab/debian ./sharing
    sdocker run --name control -m 80m lab/debian ./sharing || echo $?
    sdocker inspect -f '{{.State.OOMKilled}}' fits control
    """
    assert user.job(script, "--mem=512") == ["137", "false", "true"]


def test_runaway_containers_never_make_the_job_run_out_of_memory(user):
    script = """
    for _ in $(seq 50); do sdocker run --rm -m 30m lab/debian tail /dev/zero || echo $?; done | uniq -c
    echo $SLURM_JOB_ID
    """
    statuses, job = user.job(script, "--mem=512")
    assert statuses.split() == ["50", "137"] and user.read("errors").count("--memory of 30 MiB") == 50
    assert "oom" not in user.read("errors") and "JobState=COMPLETED" in user.out(f"scontrol show job {job}")


def test_published_ports(user):
    user.out("mkdir site; head -c 3000000 /dev/urandom > site/f")
    script = f"""
    sdocker run -d --name a -v ./site:/site -p 18080:8000 {SERVE} > id
    sdocker run -d --name b -v ./site:/site --network none -p 127.0.0.1::8000 {SERVE} > id
    until busybox wget -qO- http://node1:18080/f | cmp - site/f; do sleep 0.1; done
    until busybox wget -qO- http://$(sdocker port b 8000)/f | cmp - site/f; do sleep 0.1; done
    sdocker ps --filter name=a --format '{{{{.Ports}}}}'
    sdocker run -p 18080:8000 lab/busybox true 2>&1 | grep -c 'in use' || true
    sdocker rm -f a; busybox wget -qO- http://node1:18080/f 2>&1 | grep -c refused || true
    """
    assert user.job(script) == ["0.0.0.0:18080->8000/tcp", "1", "a", "1"]
    user.refused("srun sdocker run -p 80:8000 lab/busybox true", "Permission denied")
    with overrides.policy("[networks]\npublish = false"):
        user.refused("srun sdocker run -p 8000 lab/busybox true", "policy")


def test_asking_for_privileges_grants_none(user, docker):
    flags = "--privileged --cap-add SYS_ADMIN --security-opt seccomp=unconfined --group-add 6"
    show = "lab/busybox sh -c 'grep -E \"^(CapEff|CapBnd|Seccomp):\" /proc/self/status; id -G; ls /dev'"
    asked = user.run(f"srun sdocker run {flags} --group-add project {show}")
    # Docker 20.10 fails with --privileged where root itself lacks a capability.
    control = docker.out(f"docker run --rm {flags.removeprefix('--privileged')} {show}")
    assert asked.stdout.strip() == user.out(f"srun sdocker run {show}") != control
    assert "going on without --privileged, --cap-add=SYS_ADMIN" in asked.stderr and "project" not in asked.stderr
    with overrides.policy('[privileges]\nflags = "refuse"'):
        user.refused(f"srun sdocker run {flags} {show}", "policy refuses --privileged")


def test_hostname_and_hosts(anyone):
    show = "sh -c 'hostname; grep -c 10.1.2.3.*db /etc/hosts'"
    assert anyone.out(f"srun sdocker run -h box --add-host db:10.1.2.3 lab/busybox {show}") == "box\n1"
