"""docker-py and bare sockets against Docker's API. The arguments name the checks to run."""

import concurrent.futures
import contextlib
import io
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tarfile
import time

import docker

client = docker.from_env(max_pool_size=128)
IMAGE = "lab/busybox"


def sandbox(command="sleep 600", image=IMAGE, **options):
    return client.containers.run(image, command, detach=True, **{"network_mode": "none", **options})


def refusal(work):
    try:
        work()
    except docker.errors.APIError as error:
        return error.status_code, error.explanation
    raise AssertionError("it was not refused")


def until(holds):
    while not holds():
        time.sleep(0.05)


def bare(data=b""):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["DOCKER_HOST"].removeprefix("unix://"))
    connection.sendall(data)
    return connection


def server():
    return int(subprocess.check_output(["pgrep", "--oldest", "-u", str(os.getuid()), "-f", "__main__ api [0-9]+$"]))


def one_world():
    box = sandbox(name="seen", labels={"team": "a"})
    assert subprocess.check_output(["docker", "ps", "--format", "{{.Names}}"]) == b"seen\n"
    subprocess.run(["docker", "exec", "seen", "touch", "/marked"], check=True)
    assert box.exec_run("ls /marked") == (0, b"/marked\n")
    since = time.time()
    subprocess.run(["sdocker", "run", "-d", "--name", "typed", IMAGE, "sleep", "600"], check=True, capture_output=True)
    assert [each.name for each in client.containers.list(filters={"label": "team=a"})] == ["seen"]
    client.containers.get("typed").stop(timeout=600)
    client.containers.get("typed").remove()
    events = client.events(since=since, until=time.time(), filters={"container": "typed"}, decode=True)
    assert [event["Action"] for event in events] == ["create", "start", "kill", "die", "stop", "destroy"]
    box.remove(force=True)


def settings():
    gpus = [docker.types.DeviceRequest(count=1, capabilities=[["gpu"]])]
    files = [docker.types.Ulimit(name="nofile", soft=100, hard=200)]
    options = {"device_requests": gpus, "ulimits": files, "nano_cpus": 5 * 10**8, "mem_limit": "64m"}
    script = "nvidia-smi -L | wc -l; ulimit -n; nproc; echo $A; stat -fc %T /fast; pwd"
    options |= {"environment": {"A": "a b"}, "tmpfs": {"/fast": "size=1m"}, "working_dir": "/var"}
    box = sandbox(["-c", f"{script}; exec sleep 600"], "lab/debian", entrypoint=["sh", "-e"], **options)
    expected = b"1\n100\n1\na b\ntmpfs\n/var\n"
    assert box.exec_run(["sh", "-c", script]).output == expected
    until(lambda: box.logs().count(b"\n") == 6)
    assert box.logs() == expected
    assert box.attrs["Config"]["Entrypoint"] == ["sh", "-e"] and box.attrs["HostConfig"]["NanoCpus"] == 5 * 10**8
    assert box.exec_run(["sh", "-c", "head -c 500m /dev/zero | tail"]).exit_code == 137
    assert box.stats(stream=False, one_shot=True)["memory_stats"]["limit"] == 64 << 20
    box.remove(force=True)
    # The server has kept none of that for the next.
    script = "nvidia-smi -L | wc -l; [ $(ulimit -n) != 100 ] && nproc"
    plain = client.containers.run("lab/debian", ["sh", "-c", script], device_requests=[{"Count": -1}], remove=True)
    assert plain.split() == [b"2", b"%d" % len(os.sched_getaffinity(server()))]


def refusals():
    status, words = refusal(lambda: sandbox(sysctls={"net.core.somaxconn": "1"}))
    assert status == 400 and "HostConfig.Sysctls" in words and "with-docker" in words
    status, words = refusal(client.plugins.list)
    assert status == 501 and "GET /plugins" in words and "with-docker" in words
    status, words = refusal(lambda: client.containers.create("node1:5000/absent"))
    assert status == 404 and "No such image" in words
    box = sandbox(name="taken")
    assert refusal(lambda: sandbox(name="taken"))[0] == refusal(box.remove)[0] == 409
    box.kill()
    assert refusal(lambda: box.exec_run("true"))[0] == refusal(box.kill)[0] == 409
    box.remove()
    assert refusal(box.reload)[0] == 404


def bad_clients():
    box = sandbox(["sh", "-c", "seq 200000; exec sleep 600"])
    box.exec_run("true")
    before = len(os.listdir(f"/proc/{server()}/fd"))
    flood = client.api.exec_create(box.id, ["head", "-c", "20000000", "/dev/zero"])["Id"]
    with contextlib.ExitStack() as stalled:
        for request in (
            b"POST /containers/create HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\n{",
            b"GET /_pi",
            b"GET /events HTTP/1.1\r\nHost: x\r\n\r\n",
            b"GET /containers/%b/logs?stdout=1&follow=1 HTTP/1.1\r\nHost: x\r\n\r\n" % box.id.encode(),
            b"POST /containers/%b/wait HTTP/1.1\r\nHost: x\r\n\r\n" % box.id.encode(),
            b"POST /containers/%b/attach?stream=1&stdout=1 HTTP/1.1\r\nHost: x\r\n\r\n" % box.id.encode(),
            b"POST /exec/%b/start HTTP/1.1\r\nHost: x\r\n\r\n" % flood.encode(),
        ):
            stalled.enter_context(bare(request))
        large = json.dumps({"Image": "x" * 2**21}).encode()
        head = b"POST /containers/create HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
        for request, status in ((b"\xff\0 nonsense\r\n\r\n", b"400"), (head % len(large) + large, b"413")):
            with bare(request) as connection:
                assert connection.recv(4096).split()[1] == status
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT):
            os.kill(server(), number)
        assert box.exec_run("echo served") == (0, b"served\n")
    until(lambda: client.api.exec_inspect(flood)["ExitCode"] == 0)
    # docker-py keeps a connection for each address that it has used.
    client.close()
    until(lambda: len(os.listdir(f"/proc/{server()}/fd")) <= before)
    os.kill(dead := server(), signal.SIGKILL)
    until(lambda: not os.path.exists(f"/proc/{dead}"))
    assert docker.from_env().containers.get(box.id).exec_run("echo again").output == b"again\n"
    box.remove(force=True)


def many_at_once():
    """An exec's output comes so soon that docker-py would lose it, if the server didn't hold it back."""
    box = sandbox()
    with concurrent.futures.ThreadPoolExecutor(128) as pool:
        results = pool.map(lambda n: box.exec_run(["sh", "-c", f"echo {n}; exit {n % 100}"]), range(256))
        assert [*results] == [(n % 100, b"%d\n" % n) for n in range(256)]
    box.remove(force=True)


def swe_bench():
    """The calls that its harness makes for one instance."""
    assert client.images.get("lab/debian").id
    options = {"name": "sweb.eval.one", "user": "root", "detach": True, "cap_add": ["SYS_ADMIN"]}
    platform = f"linux/{os.uname().machine}"
    box = client.containers.create("lab/debian", command="tail -f /dev/null", platform=platform, **options)
    assert refusal(lambda: client.containers.create("lab/debian", "true", **options))[0] == 409
    box.start()
    script = b"echo testing in $PWD; echo failed >&2; exit 1\n"
    with tarfile.open(mode="w", fileobj=(data := io.BytesIO())) as archive:
        entry = tarfile.TarInfo("eval.sh")
        entry.size = len(script)
        archive.addfile(entry, io.BytesIO(script))
    assert box.exec_run("mkdir -p /testbed").exit_code == 0
    assert box.put_archive("/testbed", data.getvalue())
    assert box.exec_run("ls", workdir="/testbed", user="root") == (0, b"eval.sh\n")
    tests = client.api.exec_create(box.id, "/bin/bash /testbed/eval.sh")["Id"]
    assert sorted(b"".join(client.api.exec_start(tests, stream=True)).splitlines()) == [b"failed", b"testing in /"]
    assert client.api.exec_inspect(tests)["ExitCode"] == 1
    slow = client.api.exec_create(box.id, "sleep 600")["Id"]
    client.api.exec_start(slow, stream=True)
    assert client.api.exec_inspect(slow)["Running"] and client.api.exec_inspect(slow)["Pid"]
    box.exec_run("touch /timed-out", detach=True)
    until(lambda: box.exec_run("ls /timed-out").exit_code == 0)
    subprocess.run(["docker", "stop", "--time=600", box.id], check=True, capture_output=True)
    subprocess.run(["docker", "rm", "-f", box.id], check=True, capture_output=True)
    assert client.containers.list(all=True) == []


def mini_swe_agent():
    from minisweagent.environments.docker import DockerEnvironment

    quiet = logging.getLogger("quiet")
    environment = DockerEnvironment(image="lab/debian", cwd="/testbed", env={"PAGER": "cat"}, logger=quiet)
    assert environment.execute({"command": "echo $PAGER > note"})["returncode"] == 0
    result = environment.execute({"command": "pwd; cat note; exit 3"})
    assert (result["output"], result["returncode"]) == ("/testbed\ncat\n", 3)
    environment.cleanup()
    environment.container_id = None
    until(lambda: not client.api.containers(all=True))


for name in sys.argv[1:]:
    globals()[name]()
    print(name, flush=True)
