"""The site's `filter = "docker"`, against Docker's own."""

import os

import pytest
from lab import overrides

FILTER = '[privileges]\nfilter = "docker"'
# Calls from this number on are newer than some of the Dockers that the lab runs.
NEW = 440


def calls(output):
    return {(kind, int(number)) for kind, number in map(str.split, output)}


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the numbers are those of x86-64")
def test_the_filter_allows_what_dockers_does(user, docker):
    for who in (user, docker):
        who.program("calls.c")
    # With these two, Docker allows the calls for NUMA and for another rank's memory.
    plain = "docker run --rm --network none --cap-add SYS_NICE --cap-add SYS_PTRACE -v $PWD:/w lab/debian /w/calls"
    dockers = calls(docker.out(plain).splitlines())
    script = """
    sdocker run lab/debian ./calls > own
    sdocker run -u 0 lab/debian ./calls > root
    sdocker run -d --name c lab/debian sleep 600 > id; sdocker exec c ./calls > guest
    sdocker exec c sh -c 'cat /proc/keys /proc/timer_list; ls /sys/firmware'
    """
    with overrides.policy(FILTER):
        assert user.job(script) == []
    assert user.read("own") == user.read("root") == user.read("guest")
    ours = calls(user.read("own").splitlines())
    assert {each for each in ours - dockers if each[1] < NEW} == set()
    # mount_setattr, quotactl_fd, three for security modules, and open_tree_attr.
    assert not ours & {("call", number) for number in (442, 443, 459, 460, 461, 467)}
    # Two that no kernel implements, and what only older Dockers allow: io_uring, AF_ALG and AF_VSOCK.
    expected = {("call", number) for number in (214, 215, 425, 426, 427)} | {("socket", 38), ("socket", 40), ("x32", 0)}
    assert dockers - ours <= expected
    unfiltered = calls(user.out("srun sdocker run lab/debian ./calls").splitlines())
    assert {("call", 165), ("call", 435), ("clone", 28), ("personality", 18), ("socket", 40)} <= unfiltered - ours
