"""The requests that pyxis's options and Docker's flags become, and the servers that both connect a container to."""

import os
import pwd

import pytest

from slurm_docker.cli import flags, het_steps, options, run, spank
from slurm_docker.common.errors import SdockerError
from slurm_docker.plan.model import SLURM_COMMANDS
from slurm_docker.task import services
from slurm_docker.wire.run import RunRequest
from slurm_docker.wire.values import Mount, Port

STEP = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"}


def srun(host=STEP, program="true", **given):
    passed = {spank.PASSED + key: value for key, value in {"IMAGE": "ubuntu", **given}.items()}
    return spank.build([program], host | passed)


def docker_run(line, **host):
    return run.build(*options.parse(flags.RUN, line.split(), "run"), host, line.split())


def test_pyxis_defaults():
    request = srun().request
    assert (request.image, request.pull, request.user, request.mounts) == ("ubuntu", "missing", "", ())
    assert (request.network, request.ipc, request.hostname, request.outside_commands) == ("host", "shared", "", ())
    assert (request.metadata.entrypoint, request.metadata.remove, request.mount_directory) == ("", True, False)


def test_pyxis_names_and_namespaces():
    request = srun(IMAGE="dockerd://a", NAME="box:exec", UNSHARE="net,ipc,uts", WRITABLE="1", ENTRYPOINT="1").request
    assert (request.image, request.pull, request.name, request.reuse) == ("a", "never", "box", "exec")
    assert (request.network, request.ipc) == ("none", "private")
    assert request.hostname == os.uname().nodename.partition(".")[0]
    assert (request.writable, request.metadata.entrypoint, request.metadata.remove) == (True, None, False)


def test_pyxis_mounts_and_devices():
    request = srun(MOUNTS="/a:/b:ro,/dev/fuse,umount:/c", MOUNT_HOME="1", REMAP_ROOT="1", READONLY="1").request
    assert request.mounts == (
        Mount("bind", "/b", "/a", read_only=True),
        Mount("bind", "/root", pwd.getpwuid(os.getuid()).pw_dir, origin="default"),
        Mount("tmpfs", "/tmp", origin="default"),
        Mount("tmpfs", "/run", origin="default"),
    )
    assert (request.devices, request.user, request.read_only) == (("/dev/fuse",), "0", True)


def test_a_batch_script_is_mounted_and_can_start_steps():
    script = "/var/spool/slurmd/job00007/slurm_script"
    request = srun(program=script).request
    assert request.mounts == (Mount("bind", script, script, read_only=True, origin="launcher"),)
    assert request.outside_commands == srun(host={}).request.outside_commands == SLURM_COMMANDS
    assert srun(program=script, NO_SLURM_COMMANDS="1").request.outside_commands == ()


def test_the_hosts_search_path_goes_in_only_by_name():
    command = srun({"PATH": "/p", "LANG": "C", "A": "1"}, ENV="PATH,ABSENT").command
    assert (command.env, command.base_env) == ({"PATH": "/p"}, {"A": "1"})


def test_pyxis_variables_hold_only_under_its_prefix():
    host = {"PYXIS_CONTAINER_WORKDIR": "/w"}
    found = srun(host), srun(host, WORKDIR="/x"), srun(host, PREFIX="docker")
    assert [spec.request.workdir for spec in found] == ["/w", "/x", ""]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"IMAGE": ""}, "for Slurm's plugin to call"),
        ({"WRITABLE": "1", "READONLY": "1"}, "both --container-writable and --container-readonly"),
        ({"MOUNT_HOME": "1", "NO_MOUNT_HOME": "1"}, "both --container-mount-home and --no-container-mount-home"),
        ({"UNSHARE": "net,pid"}, "pid is not a namespace"),
        ({"NAME": "box:new"}, "not NAME"),
        ({"MOUNTS": "data:/b"}, "not SRC"),
    ],
)
def test_bad_pyxis_options(given, message):
    with pytest.raises(SdockerError, match=message):
        srun(**given)


def test_dockers_defaults():
    spec = docker_run("ubuntu ls -l")
    assert (spec.command.arguments, spec.command.entrypoint, spec.command.env) == (("ls", "-l"), None, {})
    assert spec.request == RunRequest("ubuntu", spec.request.task, network="host", metadata=spec.request.metadata)


def test_a_detached_server_gets_a_bridge_and_a_log():
    spec = docker_run("-d -p 80:81 -e A -e B=2 --entrypoint= --slurm-commands --privileged ubuntu", A="1")
    request = spec.request
    assert (request.network, request.log_driver, request.metadata.ports) == ("bridge", "local", (Port("", 80, 81),))
    assert (request.outside_commands, request.privileges) == (SLURM_COMMANDS, ("--privileged",))
    assert (spec.command.env, spec.command.entrypoint) == ({"A": "1", "B": "2"}, "")


def test_only_the_sources_of_volumes_are_created():
    spec = docker_run("-v /a:/b --mount type=bind,src=/c,dst=/d,ro --tmpfs /e:mode=700 ubuntu")
    assert spec.process.creatable == ("/a",)
    assert spec.request.mounts == (
        Mount("bind", "/b", "/a"),
        Mount("bind", "/d", "/c", read_only=True),
        Mount("tmpfs", "/e", no_exec=True, mode=0o700),
    )


def test_every_way_of_naming_gpus_and_devices_counts():
    gpus = "--gpus 2,capabilities=video --device nvidia.com/gpu=1 -e CUDA_VISIBLE_DEVICES=0"
    request = docker_run(f"{gpus} -e NVIDIA_DRIVER_CAPABILITIES=compute -v /dev/fuse:/dev/fuse ubuntu").request
    assert [(choice.count, choice.names) for choice in request.gpus] == [(2, None), (None, ("1",)), (None, ("0",))]
    assert (request.driver_capabilities, request.devices, request.mounts) == (("compute", "video"), ("/dev/fuse",), ())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--rm", "no image was given"),
        ("--gpus 1 --gpus 2 ubuntu", "--gpus was given twice"),
        ("--pull often ubuntu", "--pull often is not supported"),
        ("--uts host --hostname a ubuntu", "can't go with --uts host"),
    ],
)
def test_bad_run_flags(line, message):
    with pytest.raises(SdockerError, match=message):
        docker_run(line)


@pytest.fixture
def forwarded(tmp_path):
    """The variables of `ssh -X`."""
    (tmp_path / ".Xauthority").touch()
    return {"DISPLAY": "localhost:10.0", "HOME": str(tmp_path)}


def test_a_display_brings_its_cookie_unless_one_is_given(forwarded, tmp_path):
    request, env = services.connected(RunRequest("a"), forwarded, {})
    (cookie,) = request.mounts
    assert (cookie.source, cookie.read_only, request.ipc) == (str(tmp_path / ".Xauthority"), True, "auto")
    assert env == {"DISPLAY": "localhost:10.0", "XAUTHORITY": cookie.target}
    assert services.connected(RunRequest("a"), forwarded, {"XAUTHORITY": "/own"})[0] == RunRequest("a")
    assert services.connected(RunRequest("a"), forwarded, {"DISPLAY": ""}) == (RunRequest("a"), {})


@pytest.mark.parametrize(
    ("fields", "text"), [({"network": "bridge"}, "--network host"), ({"network": "host", "hostname": "a"}, "cookie")]
)
def test_a_display_that_cannot_work_gets_a_warning(fields, text, forwarded, capfd):
    services.connected(RunRequest("a", **fields), forwarded, {})
    assert text in capfd.readouterr().err


def test_mps_gets_its_pipes_and_shared_memory_unless_the_user_chose(tmp_path):
    host = {"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)}
    request, _ = services.connected(RunRequest("a"), host, {})
    assert ([mount.target for mount in request.mounts], request.ipc) == ([str(tmp_path)], "shared")
    chosen = RunRequest("a", mounts=(Mount("bind", str(tmp_path.parent), "/a"),), ipc="private")
    assert services.connected(chosen, host, {}) == (chosen, {})


@pytest.mark.parametrize(
    ("groups", "title", "own"),
    [
        (":", "[7.0+1]", {"IMAGE": "a", "WORKDIR": "/w"}),
        (":", "[7.0]", {"IMAGE": "a"}),
        ("1:0", "[7.3]", {"IMAGE": "a", "WORKDIR": "/w"}),
        ("0-1:2", "[9.0]", {"IMAGE": "b"}),
    ],
)
def test_a_part_of_a_step_finds_its_options(groups, title, own):
    sent = {"S": groups, "0_IMAGE": "a", "1_WORKDIR": "/w", "2_IMAGE": "b"}
    env = {het_steps.PART + key: value for key, value in sent.items()} | {f"{spank.PASSED}IMAGE": "last"}
    env |= {f"{spank.PASSED}TITLE": title, "SLURM_JOB_ID_HET_GROUP_0": "7", "SLURM_JOB_ID_PACK_GROUP_2": "9"}
    found = het_steps.with_own_options(env)
    assert {name.removeprefix(spank.PASSED): found[name] for name in found if spank.PASSED in name} == own
    with pytest.raises(SdockerError, match="which part"):
        het_steps.with_own_options(env | {f"{spank.PASSED}TITLE": "[8.0]"})
