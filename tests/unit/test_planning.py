import contextlib

import pytest

from slurm_docker.common.errors import SdockerError
from slurm_docker.common.frozen import replace
from slurm_docker.plan import accounts, command, container, front_ends, join, references
from slurm_docker.plan.model import Driver
from slurm_docker.wire import config
from slurm_docker.wire.run import RunRequest, TaskView
from slurm_docker.wire.values import Allocation, Identity, Image, Mount, Selection

USER = Identity(2001, 2001, (2001, 3001), "ada", "/home/ada", ((2001, "ada"), (3001, "project")))
CALLER = container.Caller(USER, Allocation(7, "0", "0", "0", 1 << 30), (-1,) * 16, 8 << 30)
IMAGE = Image("image", "sha256:0")


def plan(here="/home/ada/work", image=IMAGE, policy="", caller=CALLER, launch="", **fields):
    request, rules = RunRequest("image", TaskView(here, launch=launch), **fields), config.parse(policy.encode())
    request = front_ends.with_defaults(request)
    container.check(request, caller, rules)
    return container.make(request, caller, image, Selection(), Driver(), rules)


def binds(made):
    return [mount.target for mount in made.mounts if mount.kind == "bind"]


@pytest.mark.parametrize(
    ("here", "mounted"),
    [("/data/x", True), ("/tmp", True), ("/usrdata", True), ("/", False), ("/usr/lib", False), ("/opt", False)],
)
def test_the_directory_is_mounted_unless_it_would_hide_the_system(here, mounted):
    made = plan(here)
    assert (binds(made), made.workdir) == (([here], here) if mounted else ([], "/"))


def test_the_directory_does_not_hide_the_images_workdir():
    assert binds(plan("/srv", replace(IMAGE, workdir="/srv/app"))) == []


def test_mounts_come_parents_first():
    made = plan("", mounts=(Mount("bind", "/a/b/../b/c", "/x"), Mount("bind", "//a/", "/y")))
    assert binds(made) == ["/a", "/a/b/c"]


@pytest.mark.parametrize(
    "mount",
    [
        *(
            Mount("bind", target, "/x")
            for target in ("/", "/dev", "/dev/nvidia1", "/proc/sys", "x", "/run/nvidia-container-devices/0")
        ),
        Mount("bind", "/x", "/dev/nvidia1"),
        Mount("bind", "/x", "/x", origin="site"),
    ],
)
def test_refused_mounts(mount):
    with pytest.raises(SdockerError):
        plan(mounts=(mount,))


def test_mount_roots_match_by_component():
    policy = '[mounts]\nroots = ["/data"]'
    assert binds(plan(policy=policy, mounts=(Mount("bind", "/x", "/data/set"),))) == ["/x"]
    with pytest.raises(SdockerError):
        plan(policy=policy, mounts=(Mount("bind", "/x", "/database"),))


def test_only_ranks_share_the_nodes_pids():
    assert plan(launch="x").host_pid and not plan().host_pid


@pytest.mark.parametrize(("asked", "fits"), [("a", True), ("a:latest", True), ("b:latest", False), ("a:2", False)])
def test_a_named_container_keeps_its_image(asked, fits):
    with contextlib.nullcontext() if fits else pytest.raises(SdockerError, match="was made from"):
        join.check_image(RunRequest(asked, name="c"), replace(IMAGE, name="docker.io/library/a:latest"))


def test_an_image_cannot_ask_the_hook_for_more():
    made = plan(image=replace(IMAGE, env={"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_IMEX_CHANNELS": "0", "A": "1"}))
    assert made.engine_env == {"NVIDIA_VISIBLE_DEVICES": "void", "NVIDIA_IMEX_CHANNELS": ""}


def test_environment():
    host = {"SLURM_SUBMIT_DIR": "/s", "I_MPI_ROOT": "/h", "https_proxy": "p", "PATH": "/h", "CUDA_VISIBLE_DEVICES": "3"}
    env = command.environment(command.Command(), plan().describe(), host)
    assert {name: env.get(name) for name in host} == dict.fromkeys(host) | {
        "SLURM_SUBMIT_DIR": "/s",
        "https_proxy": "p",
        "PATH": command.DEFAULT_PATH,
    }


def test_accounts_put_the_caller_first_and_keep_the_images():
    image = "root:x:0:0::/root:/bin/bash\nada:x:1000:1000::/:/bin/sh\nubuntu:x:2001:2001::/:/bin/sh"
    lines = accounts.passwd(image, USER).splitlines()
    assert lines[0] == "ada:x:2001:2001:ada:/home/ada:/bin/bash"
    assert [line.split(":")[0] for line in lines] == ["ada", "root", "ubuntu"]


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("index.docker.io/ubuntu:24.04", "docker.io/library/ubuntu:24.04"),
        ("localhost/a", "localhost/a:latest"),
        (f"host:5000/a/b:1@sha256:{'0' * 64}", f"host:5000/a/b@sha256:{'0' * 64}"),
    ],
)
def test_image_names(text, full):
    assert str(references.parse(text)) == full


@pytest.mark.parametrize("text", ["", "Ubuntu", "a b", "a/../b", "a?x=1", "a:", "a\n", "-v", "a" * 600])
def test_bad_image_names(text):
    with pytest.raises(SdockerError):
        references.parse(text)


def test_a_directory_outside_the_mount_roots_is_a_warning():
    made = plan(policy='[mounts]\nroots = ["/data"]')
    assert (binds(made), made.workdir) == ([], "/") and "/home/ada/work is not mounted" in made.warnings[0]


def test_the_workdir_is_created_unless_that_is_declined():
    directory = Mount("directory", "/new", origin="default")
    assert directory in plan(workdir="/new/").mounts
    assert directory not in plan(workdir="/new", create_workdir=False).mounts


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"workdir": "below"}, "is not absolute"),
        ({"workdir": "/" + "a" * 4096}, "is longer than"),
        ({"mounts": (Mount("bind", "/x", "/a"), Mount("bind", "/x/", "/b"))}, "two different mounts"),
        ({"hostname": "a b"}, "not a host's name"),
        ({"extra_hosts": (("a", "fe80::1%eth0"),)}, "not an address"),
        ({"network": "other", "policy": '[networks]\nallow = ["host"]'}, "does not allow the network"),
        ({"outside_commands": ("rm",)}, "only Slurm's commands"),
        ({"outside_commands": ("srun",), "network": "none"}, "only on the host's network"),
        ({"outside_commands": ("srun",), "detach": True}, "detached"),
        ({"privileges": ("--privileged",), "policy": '[privileges]\nflags = "refuse"'}, "refuses --privileged"),
    ],
)
def test_refusals(fields, words):
    with pytest.raises(SdockerError, match=words):
        plan(**fields)


def test_on_the_hosts_network_the_gateway_is_the_node_itself():
    hosts = (("a", "host-gateway"),)
    assert plan(extra_hosts=hosts).extra_hosts == (("a", "127.0.0.1"),)
    assert plan(extra_hosts=hosts, network="bridge").extra_hosts == hosts
