"""docker-py against the images, archives and builds of Docker's API. The arguments name the checks to run."""

import io
import os
import sys
import tarfile

import docker

client = docker.from_env()
IMAGE = "lab/busybox"


def refusal(work, *arguments, **options):
    try:
        work(*arguments, **options)
    except docker.errors.APIError as error:
        return f"{error.status_code} {error.explanation}"
    raise AssertionError("it was not refused")


def archive(files, mode="w"):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode) as tar:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size, info.uid = len(content), 1234
            tar.addfile(info, io.BytesIO(content))
    return data.getvalue()


def archives():
    box = client.containers.create(IMAGE, "sleep 600", network_mode="none")
    box.put_archive("/", archive({"new/early": b"early"}, "w:gz"))
    box.start()
    large = os.urandom(5_000_000)
    box.put_archive("/new", iter([archive({"large": large})]))
    assert box.exec_run("cat /new/early").output == b"early"
    chunks, status = box.get_archive("/new/large")
    assert (status["name"], status["size"], status["mode"]) == ("large", len(large), 0o644)
    with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as tar:
        assert tar.extractfile("large").read() == large

    assert refusal(box.get_archive, "/absent").startswith("404 Could not find the file /absent")
    assert refusal(box.put_archive, "/absent", archive({"a": large})).startswith("404")
    assert refusal(box.put_archive, "/new/early", archive({})).startswith("400 extraction point is not a directory")
    assert refusal(box.put_archive, "/new", archive({"../a": b""})).startswith("400 the archive's ../a lies outside")
    for damaged in (large, archive({"a": large})[:9999], archive({"a": large}, "w:gz")[:9999]):
        assert refusal(box.put_archive, "/new", damaged).startswith("400 the archive is damaged")

    # A client that hangs up in an export must not leave the container paused, or its files held.
    for path in ("export", "archive?path=/new"):
        client.api.get(f"{client.api.base_url}/containers/{box.id}/{path}", stream=True).close()
    assert box.exec_run("echo goes on").output == b"goes on\n"
    box.remove(force=True)


def refusals():
    assert "DriverOpts" in refusal(client.volumes.create, "v", driver_opts={"type": "nfs"})
    assert "driver nfs" in refusal(client.volumes.create, "v", driver="nfs")
    assert "EnableIPv6" in refusal(client.networks.create, "n", enable_ipv6=True)
    assert "Options" in refusal(client.networks.create, "n", options={"mtu": "9000"})
    assert "driver overlay" in refusal(client.networks.create, "n", driver="overlay")
    assert "all the tags" in refusal(client.api.pull, "node1:5000/any", all_tags=True)
    assert "not this node's" in refusal(client.api.pull, "node1:5000/any", platform="linux/s390x")
    assert "from a URL" in refusal(client.api.import_image_from_url, "http://node1:5000/any.tar")
    assert "store for all jobs" in refusal(client.images.prune, {"dangling": False})
    assert refusal(client.images.get, "UPPER").startswith("400 invalid reference format")
    assert "is not an image" in next(client.api.load_image(b"nonsense"))["error"]
    build = {"fileobj": io.BytesIO(b"FROM lab/busybox")}
    assert "squash" in refusal(client.images.build, squash=True, **build)
    assert "can't be built in this job" in refusal(client.images.build, **build)
    assert client.volumes.list() == [] and client.networks.list(filters={"type": "custom"}) == []


def registry():
    name = os.environ["PRIVATE"]
    repository = name.rpartition(":")[0]
    login = {"username": "ada", "password": "secret"}
    assert refusal(client.login, "ada", "wrong", registry="node1:5001").startswith("401")
    assert "can't pull" in refusal(client.images.pull, name)
    assert refusal(client.images.pull, f"{repository}:absent", auth_config=login).startswith("404")
    lines = [*client.api.pull(name, auth_config=login, stream=True, decode=True)]
    assert lines[-1] == {"status": f"Status: Downloaded newer image for {name}"}
    box = client.containers.run(name, "touch /added", detach=True, network_mode="none")
    box.wait()
    box.commit(repository, "2")
    assert "error" in [*client.images.push(repository, "2", stream=True, decode=True)][-1]
    assert client.login("ada", "secret", registry="node1:5001")["Status"] == "Login Succeeded"
    digest = [*client.images.push(repository, "2", stream=True, decode=True)][-1]["aux"]["Digest"]
    client.images.remove(f"{repository}:2")
    assert client.containers.run(f"{repository}@{digest}", "ls /added", network_mode="none") == b"/added\n"


def builds():
    name = os.environ["PRIVATE"]
    client.login("ada", "secret", registry="node1:5001")
    text = f"FROM {name}\nARG WORD\nRUN echo $WORD >> /version\n"
    options = {"tag": "built", "buildargs": {"WORD": "a word"}, "labels": {"by": "py"}}
    image, _ = client.images.build(fileobj=io.BytesIO(text.encode()), **options)
    assert (image.tags, image.labels) == (["built:latest"], {"by": "py"})
    assert client.containers.run("built", "cat /version", network_mode="none").decode() == f"{name}\na word\n"
    lines = [*client.api.build(fileobj=io.BytesIO(b"FROM built"), tag="again", decode=True)]
    assert lines[-1] == {"stream": "Successfully tagged again:latest\n"}
    lines = [*client.api.build(fileobj=io.BytesIO(b"FROM built\nRUN exit 3"), decode=True)]
    assert "exit code: 3" in lines[-1]["error"], lines


for check in sys.argv[1:]:
    globals()[check]()
    print(check, flush=True)
