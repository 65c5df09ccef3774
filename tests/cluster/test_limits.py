"""The command sits under the step's CPU and memory limits, and Slurm accounts for it."""

import json
import re
import time

from lab import cleanup, driving, nodes


def hog(megabytes, seconds=0):
    return f"sh -c 'dd if=/dev/zero bs={megabytes}M count=1 status=none | (sleep {seconds}; cat >/dev/null)'"


def test_in_direct_mode_docker_gets_the_steps_cpuset_and_memory(direct):
    job = direct.start(
        "srun --mem=300M bash -c 'grep Cpus_allowed_list /proc/self/status; "
        'sdocker run lab/busybox sh -c "echo up; cat"\''
    )
    cpus = job.expect(r"list:\s+(\S+)\n")[1]
    job.expect("up")
    name = cleanup.only_container()
    limits = json.loads(nodes.admin("node1", "docker", "inspect", name))[0]["HostConfig"]
    assert (limits["CpusetCpus"], limits["Memory"], limits["MemorySwap"]) == (cpus, 300 << 20, 300 << 20)


def test_slurm_reports_the_oom_kill(user):
    done = user.run("srun --mem=256M sdocker run lab/debian dd if=/dev/zero of=/dev/null bs=512M count=1")
    assert done.returncode != 0 and "Out Of Memory" in done.stderr


def test_direct_mode_holds_the_limit_too(direct):
    done = direct.run("srun --mem=256M sdocker run lab/debian dd if=/dev/zero of=/dev/null bs=512M count=1")
    assert done.returncode == 137


def test_in_direct_mode_the_memory_flag_is_dockers_limit(direct):
    hungry = "lab/debian dd if=/dev/zero of=/dev/null bs=100M count=1"
    assert direct.run(f"srun --mem=400M sdocker run --memory 50m {hungry}").returncode == 137
    assert direct.run(f"srun --mem=400M sdocker run --memory 200m {hungry}").returncode == 0


def test_control_plain_docker_ignores_the_limit(docker):
    assert (
        docker.run("srun --mem=256M docker run --rm lab/debian dd if=/dev/zero of=/dev/null bs=512M count=1").returncode
        == 0
    )


def test_two_containers_share_one_limit(user):
    user.write("two", f"sdocker run lab/debian {hog(200, 4)} & sdocker run lab/debian {hog(200, 4)}; wait")
    assert "oom" in user.run("srun --mem=256M bash two").stderr


def test_sacct_counts_memory_and_cpu_time(user):
    # Not by `ulimit -t`, which counts ticks, and on a busy machine ends it after half the time.
    burn = "until read -r used _ < /proc/$$/schedstat; [ $used -gt 3100000000 ]; do :; done"
    # Slurm looks once a second.
    user.write("work", f"{burn}; {hog(150, 3)}; echo $SLURM_JOB_ID")
    job = user.out("srun --mem=256M sdocker run lab/debian bash work")
    query = f"sacct --noheader --parsable2 --units=M --jobs={job}.0 --format=MaxRSS,TotalCPU"
    usage = driving.until(lambda: re.match(r"([\d.]+)M\|00:([\d.]+)", user.out(query)), "the step's record")
    # Slurm reads a cgroup's user time and its system time in whole seconds, and so loses up to one of each.
    assert float(usage[1]) >= 150 and float(usage[2]) >= 2


def test_suspend_and_resume(user, root):
    # The ticker ignores SIGTSTP, so only the freezer can stop it.
    job = user.batch("srun sdocker run lab/debian bash -c 'trap \"\" TSTP; while sleep .05; do echo >> ticks; done'")
    user.wait_for("\n", "ticks")
    root.out(f"scontrol suspend {job}")

    def still():
        before = user.read("ticks")
        time.sleep(1)
        return user.read("ticks") == before

    driving.until(still, "the ticks to stop")
    stopped_at = len(user.read("ticks"))
    root.out(f"scontrol resume {job}")
    driving.until(lambda: len(user.read("ticks")) > stopped_at + 5, "the ticks to go on")


def test_dev_shm_is_as_large_as_the_jobs_memory(anyone):
    size = "sh -c 'df -m /dev/shm | tail -1'"
    assert anyone.out(f"srun --mem=2G sdocker run lab/busybox {size}").split()[1] == "2048"
    assert anyone.out(f"srun sdocker run --shm-size 100m lab/busybox {size}").split()[1] == "100"
