"""A bare request with `front_end="docker"` gets every default and guard from the planner."""

import pytest

from slurm_docker.common.errors import SdockerError
from slurm_docker.common.frozen import replace
from slurm_docker.plan import accounts, command, container, front_ends, privileges
from slurm_docker.plan.model import Driver
from slurm_docker.wire import config
from slurm_docker.wire.run import RunRequest, TaskView
from slurm_docker.wire.values import Account, Allocation, Identity, Image, Mount, Selection

USER = Identity(2001, 2001, (2001, 3001), "ada", "/home/ada", ((2001, "ada"), (3001, "project")))
CALLER = container.Caller(USER, Allocation(7, "0"), (), 8 << 30)
IMAGE = Image("image", "sha256:0")
SITE = '[mounts]\nsite = [{ source = "/datasets" }]\n[environment]\nhttps_proxy = "http://a:b@proxy"'
HOST = {"SLURM_JOB_ID": "7", "SLURM_JWT": "x", "http_proxy": "x", "NCCL_X": "x", "PMI_RANK": "0", "TERM": "vt100"}


def plan(policy="", launch="", image=IMAGE, account=None, **fields):
    request = front_ends.with_defaults(RunRequest("image", TaskView("/home/ada/work", launch=launch), **fields))
    rules = config.parse(policy.encode())
    container.check(request, CALLER, rules)
    return container.make(request, CALLER, image, Selection(), Driver(), rules, account)


def binds(made):
    return [mount.target for mount in made.mounts if mount.kind == "bind"]


def test_a_sandbox_gets_only_the_mounts_that_were_asked_for():
    mounts = (Mount("bind", "/in", "/data"), Mount("bind", "/scratch", "/scratch", origin="default"))
    assert {*binds(plan(policy=SITE, mounts=mounts))} == {"/in", "/scratch", "/datasets", "/home/ada/work"}
    sandbox = plan(policy=SITE, mounts=mounts, front_end="docker")
    assert (binds(sandbox), sandbox.workdir) == (["/in"], "/")


def test_a_rank_shares_nothing_with_the_node_unless_it_asks():
    def shared(made):
        return made.network, made.host_ipc, made.host_pid, made.is_filtered

    assert shared(plan(launch="1")) == ("host", True, True, False)
    assert shared(plan(launch="1", ipc="shared", front_end="docker")) == ("bridge", False, False, True)
    asked = {"network": "host", "ipc": "host", "pid": "host", "privileges": privileges.NO_FILTER[:1]}
    assert shared(plan(front_end="docker", **asked)) == ("host", True, True, False)


def test_the_host_is_named_for_the_id_and_stays_so():
    request = front_ends.with_defaults(RunRequest("image", front_end="docker"))
    assert front_ends.with_defaults(request) == request
    made = plan(front_end="docker")
    assert len(made.new_id()) == 64 and made.new_id()[:12] == made.hostname != request.hostname


def test_only_the_jobs_own_variables_get_in():
    image = replace(IMAGE, env={"PMI_FD": "7", "PATH": "/own"})
    made = plan(SITE, image=image, account=Account(999, 999, "app", "/srv"), front_end="docker").describe()
    env = command.environment(command.Command(env={"A": "1"}, base_env={"SECRET": "x"}, tty=True), made, HOST)
    assert {name: env[name] for name in env if not name.startswith(("NVIDIA_", "CUDA_", "SDOCKER_"))} == {
        "PATH": "/own",
        "HOME": "/srv",
        "HOSTNAME": made.hostname,
        "TERM": "xterm",
        "SLURM_JOB_ID": "7",
        "PMI_RANK": "0",
        "A": "1",
    }
    assert HOST.items() <= command.environment(command.Command(), plan().describe(), HOST).items()


@pytest.mark.parametrize(
    ("wanted", "images", "found"),
    [
        ("", "", "0"),
        ("", "app:staff", "app:staff"),
        (":5", "app:staff", "app:5"),
        ("root", "app", "root"),
        ("2001:2001", "app", "2001:2001"),
        ("2001:3001", "app", ""),
        ("ada", "app", ""),
    ],
)
def test_the_user_of_a_sandbox(wanted, images, found):
    assert accounts.in_sandbox(wanted, images, USER) == found


@pytest.mark.parametrize(
    ("added", "dropped", "mask"),
    [
        ([], [], 0xA80425FB),
        (["cap_sys_admin"], ["MKNOD"], 0xA02425FB),
        (["KILL"], ["all"], 0x20),
        (["KILL"], ["KILL"], 0xA80425FB),
        (["ALL"], ["CHOWN"], 0x1FFFFFFFFFE),
    ],
)
def test_capabilities(added, dropped, mask):
    flags = tuple(f"--cap-add={name}" for name in added)
    made = plan(front_end="docker", privileges=flags, dropped_capabilities=tuple(dropped))
    lower, upper = privileges.as_bits(made.capabilities)
    assert upper << 32 | lower == mask


def test_a_capability_that_is_unknown_or_of_no_use_is_named():
    with pytest.raises(SdockerError, match="--cap-drop FLY: there is no such"):
        plan(front_end="docker", dropped_capabilities=("fly",))
    (warning,) = plan(front_end="docker", privileges=("--cap-add=SYS_ADMIN", "--cap-add=NET_ADMIN")).warnings
    assert "NET_ADMIN" in warning and "SYS_ADMIN" not in warning
