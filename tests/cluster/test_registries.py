"""What a pull into a store and a push from it ask of a registry, and how they bear its faults."""

import hashlib
import json
import re
import secrets

import pytest
from lab import driving, nodes, overrides

SKOPEO = "skopeo --insecure-policy copy -q --src-tls-verify=false --dest-tls-verify=false"
ID = "sdocker inspect -f '{{.Id}}'"


@pytest.fixture
def keeper(users):
    """A user with a home of the test's own, so that skopeo remembers nothing, and a store with a colon in its path."""
    return users("user1", "export HOME=$PWD SDOCKER_STORE=$PWD/my:store")


def new_name():
    return f"node1:5000/test/{secrets.token_hex(4)}"


def publish(script="echo first > /version", changes=(), base="lab/busybox"):
    name = new_name()
    with overrides.image(name, script, changes, base):
        nodes.admin("node1", "docker", "push", name)
    return name


@pytest.fixture(scope="module")
def small():
    return publish()


@pytest.fixture(scope="module")
def large():
    return publish("head -c 4000000 /dev/urandom > /large")


def raw(name):
    return nodes.admin("node1", "skopeo", "inspect", "--raw", "--tls-verify=false", f"docker://{name}")


def manifest(name):
    return json.loads(raw(name))


def layers(name):
    return [layer["digest"] for layer in manifest(name)["layers"]]


def requests(pattern, name):
    """The digests in skopeo's successful requests about this image's repository."""
    log = nodes.path("node1", "/var/log/lab/registry.log").read_text()
    method, rest = pattern.split()
    path = name.partition("/")[2].partition(":")[0]
    found = re.findall(rf'"{method} /v2/{path}/blobs/{rest}sha256(?::|%3A)(\w+)\S* \S+ 20[01] .*"skopeo', log)
    return [f"sha256:{each}" for each in found]


def downloads(name):
    return requests("GET (?:)", name)


def uploads(name):
    return requests(r"PUT uploads/\S*digest=", name)


def in_docker(name, script):
    nodes.admin("node1", "docker", "pull", name)
    try:
        return nodes.admin("node1", "docker", "run", "--rm", name, "sh", "-ec", script)
    finally:
        nodes.admin("node1", "docker", "rmi", "--force", name)


def left_over(user):
    return [path.name for path in user.files.glob("my:store/downloads/**/*") if path.is_file()]


def behind(user, fault, name):
    """The image's name at a registry with a fault, and that server."""
    user.program("bad_registry.py")
    server = user.start(f"python3 bad_registry.py {fault}")
    return name.replace("5000", server.expect(r"port (\d+)\.")[1]), server


def test_a_pull_keeps_dockers_config_and_id(keeper):
    name = publish(changes=["ONBUILD RUN touch /built", "HEALTHCHECK CMD true"])
    keeper.out(f"sdocker pull {name}")
    found = json.loads(keeper.out(f"sdocker inspect {name}"))[0]
    assert found["Id"] == manifest(name)["config"]["digest"]
    assert found["Config"]["OnBuild"] == ["RUN touch /built"]
    assert found["Config"]["Healthcheck"] == {"Test": ["CMD-SHELL", "true"]}
    assert left_over(keeper) == []


def test_a_list_gives_this_nodes_image_and_its_own_digest(keeper, small):
    name = small
    own = raw(name)
    entry = {"mediaType": json.loads(own)["mediaType"], "size": len(own)}
    entry["digest"] = f"sha256:{hashlib.sha256(own.encode()).hexdigest()}"
    kind = "application/vnd.docker.distribution.manifest.list.v2+json"
    here = nodes.admin("node1", "dpkg", "--print-architecture").strip()

    def put(tag, *architectures):
        entries = [entry | {"platform": {"os": "linux", "architecture": each}} for each in architectures]
        text = json.dumps({"schemaVersion": 2, "mediaType": kind, "manifests": entries})
        url = f"http://node1:5000/v2/{name.partition('/')[2]}/manifests/{tag}"
        request = f"r.Request({url!r}, {text.encode()!r}, {{'Content-Type': {kind!r}}}, method='PUT')"
        nodes.admin("node1", "python3", "-c", f"import urllib.request as r; r.urlopen({request})")
        return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"

    digest = put("both", "s390x", here)
    put("other", "s390x")
    assert digest in keeper.out(f"sdocker pull {name}:both")
    assert keeper.out(f"{ID} {name}:both") == manifest(name)["config"]["digest"]
    keeper.refused(f"srun sdocker run {name}:other true", "no build for this node's architecture")


def test_a_schema_1_image_is_converted(keeper):
    name = publish(changes=["ENV A=kept"])
    old = name.replace("5000", "5002")
    settings = "REGISTRY_HTTP_ADDR=node1:5002 REGISTRY_COMPATIBILITY_SCHEMA1_ENABLED=true"
    settings += " REGISTRY_STORAGE_FILESYSTEM_ROOTDIRECTORY=$PWD/data"
    server = keeper.start(f"{settings} docker-registry serve /lab/node/etc/registry.yml &> log & cat; kill $!")
    driving.until(lambda: "listening" in keeper.read("log"), "the registry")
    keeper.out(f"{SKOPEO} --format=v2s1 --digestfile=digest docker://{name} docker://{old}")
    assert manifest(old)["schemaVersion"] == 1
    assert keeper.read("digest") in keeper.out(f"sdocker pull {old}")
    assert keeper.out(f"srun sdocker run {old} sh -c 'echo $A; cat /version'") == "kept\nfirst"
    server.finish()


def test_a_502_and_a_cut_connection_are_tried_again(keeper, large):
    name = large
    flaky, server = behind(keeper, "flaky", name)
    done = keeper.run(f"sdocker pull {flaky}")
    server.finish()
    assert done.returncode == 0 and "502" in done.stderr and "trying again" in done.stderr, done.stderr
    base, top = layers(name)
    assert server.seen.count(base) == 1 and server.seen.count(top) >= 3
    assert keeper.out(f"{ID} {flaky}") == manifest(name)["config"]["digest"]


def test_a_failed_pull_keeps_its_finished_layers_until_the_next_or_a_prune(keeper, large):
    name = large
    base, _ = layers(name)
    closed, server = behind(keeper, "closed", name)
    assert "can't pull" in keeper.run(f"sdocker pull {closed}").stderr
    assert left_over(keeper) == [base[7:]]
    assert "space: 0B" not in keeper.out("sdocker image prune") and left_over(keeper) == []
    assert "can't pull" in keeper.run(f"sdocker pull {closed}").stderr
    keeper.out(f"touch open; sdocker pull {closed}")
    server.finish()
    # Once before the prune, and once after it.
    assert server.seen.count(base) == 2 and left_over(keeper) == []


@pytest.mark.parametrize(
    "obstacle", ["credHelpers", pytest.param("credsStore", marks=pytest.mark.slow), "runtime directory", "no policy"]
)
def test_a_public_pull_needs_no_setup(keeper, small, obstacle):
    configs = {"credHelpers": {"node1:5000": "made-up"}, "credsStore": "made-up"}
    keeper.out("mkdir .docker; mkdir -m 0 closed")
    if obstacle in configs:
        keeper.write(".docker/config.json", json.dumps({obstacle: configs[obstacle]}))
    runtime = "$PWD/closed" if obstacle == "runtime directory" else "$PWD"
    policy = None if obstacle == "no policy" else '{"default": [{"type": "insecureAcceptAnything"}]}'
    with overrides.replaced("/etc/containers/policy.json", policy):
        assert "Downloaded newer image" in keeper.out(f"XDG_RUNTIME_DIR={runtime} sdocker pull {small}")


def test_a_signature_policy_is_obeyed_and_named(keeper, small):
    name = small
    keeper.out("mkdir -p .config/containers/registries.d; echo > empty")
    keeper.write(".config/containers/registries.d/lab.yaml", "default-docker:\n  use-sigstore-attachments: true\n")
    signed = f"{new_name()}:1"
    keeper.out("skopeo generate-sigstore-key --output-prefix=key --passphrase-file=empty")
    signing = "--sign-by-sigstore-private-key=key.private --sign-passphrase-file=empty"
    keeper.out(f"{SKOPEO} {signing} docker://{name} docker://{signed}")
    demand = {"type": "sigstoreSigned", "keyPath": f"{keeper.directory}/key.pub"}
    policy = {"default": [{"type": "reject"}], "transports": {"docker": {"node1:5000": [demand]}}}
    with overrides.replaced("/etc/containers/policy.json", json.dumps(policy)):
        assert keeper.out(f"srun sdocker run {signed} cat /version") == "first"
        # The store has all of its layers by now, and it is refused all the same.
        errors = keeper.refused(f"srun sdocker run {name} true", "/etc/containers/policy.json", "signature")
    assert "reach the registry" not in errors and name not in keeper.out("sdocker images")
    keeper.write(".config/containers/policy.json", "{")
    keeper.refused(f"srun sdocker run {name} true", ".config/containers/policy.json")
    # The control: without a policy it is pulled.
    keeper.out(f"rm .config/containers/policy.json; sdocker pull {name}")


def test_a_push_uploads_only_what_the_registry_lacks(keeper):
    name, elsewhere = publish(), new_name()
    keeper.job(f"""
    sdocker run --name c -u 0 {name} sh -c 'echo second > /version; rm /bin/wc'
    sdocker commit c {name}:2
    sdocker tag {name}:2 {elsewhere}:2
    sdocker tag {name} {elsewhere}:1
    """)
    pulled = layers(name)
    before = downloads(name)
    for target in (f"{name}:2", f"{elsewhere}:2"):
        keeper.out(f"sdocker push {target}")
        assert layers(target)[:-1] == pulled and not {*uploads(target)} & {*pulled}
    assert layers(f"{name}:2")[-1] in uploads(name) and downloads(name) == before
    keeper.out(f"sdocker push {elsewhere}:1")
    assert manifest(f"{elsewhere}:1")["config"] == manifest(name)["config"]
    assert in_docker(f"{elsewhere}:2", "cat /version; test ! -e /bin/wc") == "second\n"


@pytest.mark.parametrize("form", [pytest.param("v2s2", marks=pytest.mark.slow), "oci"])
def test_a_push_converts_the_layers_that_the_registry_cannot_get(keeper, form):
    name, target = publish(), f"{new_name()}:1"
    keeper.out(f"{SKOPEO} --format={form} docker://{name} docker://{name}:{form}")
    keeper.job(f"""
    sdocker run --name c -u 0 {name}:{form} touch /new
    sdocker commit c {name}:2
    sdocker push {name}:2
    sdocker tag {name}:2 {target}
    """)
    # skopeo mounts a layer only from a repository in which it remembers it.
    keeper.out(f"rm -r .local/share/containers; sdocker push {target}")
    assert layers(f"{name}:2")[:-1] == layers(name) and not {*layers(target)} & {*layers(name)}
    for each in (f"{name}:2", target):
        assert in_docker(each, "cat /new /version") == "first\n"


def test_the_digest_that_a_push_prints_is_a_name(keeper):
    name = new_name()
    printed = keeper.out(f"sdocker tag lab/busybox {name}; sdocker push {name}")
    digest = f"sha256:{hashlib.sha256(raw(name).encode()).hexdigest()}"
    assert printed.endswith(f"latest: digest: {digest}")
    assert keeper.out(f"srun sdocker run --pull=never {name}@{digest} echo found") == "found"


@pytest.mark.slow
def test_two_images_fetch_and_store_a_large_base_once(keeper):
    with overrides.image("test/large-base", "head -c 120000000 /dev/urandom > /large"):
        first, second = (publish(f"echo {each} > /version", base="test/large-base") for each in ("first", "second"))
    keeper.out(f"sdocker pull {first}; sdocker pull {second}")
    *base, own = layers(second)
    assert {*base} < {*downloads(first)} and {*downloads(second)} == {own, manifest(second)["config"]["digest"]}
    assert sum(path.stat().st_size for path in keeper.files.glob("my:store/layers/*")) < 130_000_000
    assert keeper.out(f"srun sdocker run {second} sh -c 'cat /version; wc -c < /large'") == "second\n120000000"


@pytest.mark.parametrize("damage", [pytest.param("rm", marks=pytest.mark.slow), "truncate --size=4096"])
def test_a_purged_file_is_fetched_again(keeper, small, damage):
    keeper.out(f"sdocker pull {small}; {damage} my:store/layers/*")
    assert "up to date" not in keeper.out(f"sdocker pull {small}")
    assert keeper.out(f"srun sdocker run --pull=never {small} cat /version") == "first"
    assert keeper.out(f"{damage} my:store/layers/*; srun sdocker run {small} cat /version") == "first"
