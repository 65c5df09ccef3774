"""A sandbox that forks without end, eats memory or fills the disk ends alone, and its job goes on."""

import os

import pytest
from lab import cleanup, driving, nodes, overrides

START = """
eval "$(sdocker as-docker ./bin)"
docker run -d --network none --name bystander lab/busybox sleep 600 > /dev/null
"""
GOES_ON = "docker exec bystander echo there; docker run --rm --network none lab/busybox echo started\n"
# Prints how many children it has got.
FORKS = "sh -c '(for n in $(seq 40); do sleep 600 & echo; done) 2> /dev/null > /forks; exec wc -l < /forks'"


def test_the_limit_on_processes_is_each_containers_own(either):
    script = f"""
    docker exec bystander sh -c 'ulimit -u'
    docker run --rm --network none lab/busybox {FORKS}
    docker run --rm --network none --pids-limit 12 lab/busybox {FORKS}
    sdocker run --pids-limit 12 lab/busybox {FORKS}
    sdocker run --pids-limit 12 lab/busybox id -u
    """
    # The two shells count too.
    assert either.job(START + script + GOES_ON) == ["4096", "40", "10", "10", str(either.uid), "there", "started"]


def test_without_a_limit_of_its_own_a_sandbox_is_the_first_to_go(other):
    script = """
    docker exec bystander cat /proc/self/oom_score_adj
    # This takes more than the sandbox will have got, so by size alone it would be the one to go.
    python3 -c 'import time; held = b"x" * 250 * 2**20; open("holds", "w"); time.sleep(600)' &
    until [ -e holds ]; do sleep 0.1; done
    docker run -d --network none --name eater lab/debian dd if=/dev/zero of=/dev/null bs=900M count=1 > /dev/null
    docker wait eater; kill $!
    """
    assert other.job(START + script + GOES_ON, "--mem=500") == ["1000", "137", "there", "started"]


@pytest.mark.slow
def test_a_sandbox_that_fills_the_disk_is_ended(other, root):
    script = """
    docker run -d --network none --name filler lab/busybox \\
        sh -c 'while head -c 2000000 /dev/zero >> /file; do sleep 0.05; done; sleep 600' > /dev/null
    docker wait filler; docker logs filler 2>&1 | grep -o 'is nearly full'
    docker exec bystander sh -c 'head -c 1000000 /dev/zero > /file'
    """
    # The control is no sandbox, and gets the kernel's error.
    control = "sdocker run --rm lab/busybox sh -c 'cat /dev/zero > /file' 2>&1 | grep -o 'No space' || true"
    root.out("mkdir /small; mount -t tmpfs -o size=100m,mode=755 none /small")
    try:
        with overrides.policy('[images]\nwork_directory = "/small"\nmin_free_space = "24m"'):
            lines = other.job(START + script + GOES_ON + control)
            cleanup.settle()
    finally:
        root.out("umount --lazy /small; rmdir /small")
    assert lines == ["137", "is nearly full", "there", "started", "No space"]


def test_a_sandbox_cannot_reach_the_shims_file_for_writing(other):
    """Its command can be a link to /proc/self/exe, which is then the file of the monitor."""
    script = """
    sdocker run -d --name control lab/busybox sleep 600 > /dev/null
    docker inspect --format '{{.State.Pid}}' bystander control; sleep 600
    """
    other.batch(START + script)
    driving.until(lambda: len(other.read("out").split()) == 2, "both monitors")
    sandbox, control = (nodes.path("node1", f"/proc/{pid}/exe") for pid in other.read("out").split())
    assert os.statvfs(sandbox).f_flag & os.ST_RDONLY and not os.statvfs(control).f_flag & os.ST_RDONLY
