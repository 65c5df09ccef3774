"""The decisions of a pull and a push. skopeo is replaced by its answers, so nothing here reaches a registry."""

import contextlib
import hashlib
import json
import threading

import pytest

from slurm_docker.common.frozen import replace
from slurm_docker.common.units import architecture
from slurm_docker.images import exports, places, registry, signatures, skopeo, uploads
from slurm_docker.images.index import Store, Stored
from slurm_docker.plan import references
from slurm_docker.wire.config import Config
from slurm_docker.wire.store import Entry, LayerFile

PLACES = places.of_node(Config())
LAYER = {"digest": f"sha256:{'a' * 64}", "size": 1}


class Answers:
    def __init__(self):
        self.waiting = []
        self.commands = []

    def __call__(self, words, **_):
        self.commands.append(words)
        answer = self.waiting.pop(0)
        if isinstance(answer, str):
            raise skopeo.Failed(answer)
        return json.dumps(answer).encode()

    def sources(self):
        return [word for words in self.commands for word in words if word.startswith("docker://")]


@pytest.fixture
def answers(monkeypatch, tmp_path):
    monkeypatch.setattr(skopeo, "run", Answers())
    monkeypatch.setattr(skopeo, "_is_insecure", lambda *_: False)
    monkeypatch.setattr(skopeo, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(signatures, "SYSTEM_PATHS", (str(tmp_path / "policy.json"),))
    monkeypatch.setenv("HOME", str(tmp_path))
    return skopeo.run


def find(tmp_path, name="registry.test/app", known=PLACES):
    return registry.find(references.parse(name), known, None, str(tmp_path), print)


@pytest.mark.parametrize(
    ("words", "tries"),
    [
        ("reading blob sha256:ab: fetching blob: received unexpected HTTP status: 502 Bad Gateway", 3),
        ("invalid status code from registry 503 (Service Unavailable)", 3),
        ("writing blob: happened during read: unexpected EOF", 3),
        ("read tcp 10.0.0.1:4->10.0.0.2:443: read: connection reset by peer", 3),
        ("reading manifest 500 in registry.test:5000/code/app: manifest unknown", 1),
        ("initializing source docker://registry.test/code:503: manifest unknown", 1),
        ("requested access to the resource is denied", 1),
    ],
)
def test_only_a_passing_fault_is_tried_again(answers, tmp_path, words, tries):
    answers.waiting = [words] * 5
    with pytest.raises(skopeo.Failed):
        find(tmp_path)
    assert len(answers.commands) == tries


@pytest.mark.parametrize("manifest", [[], {}, {"layers": [{"digest": "sha256:../../x", "size": 1}]}, {"manifests": 1}])
def test_a_malformed_manifest_is_named(answers, tmp_path, manifest):
    answers.waiting = [manifest]
    with pytest.raises(skopeo.Failed, match="malformed"):
        find(tmp_path)


def test_a_list_gives_the_variant_that_every_processor_runs(answers, tmp_path):
    platforms = [("unknown", ""), (architecture(), "v3"), (architecture(), "")]
    entries = [
        {"digest": f"sha256:{str(number) * 64}", "platform": {"architecture": name, "variant": variant}}
        for number, (name, variant) in enumerate(platforms)
    ]
    answers.waiting = [{"manifests": entries}, {"layers": [LAYER]}, {}]
    remote = find(tmp_path)
    assert answers.sources()[1:] == [f"docker://registry.test/app@sha256:{'2' * 64}"] * 2
    assert remote.digest == f"sha256:{hashlib.sha256(json.dumps({'manifests': entries}).encode()).hexdigest()}"


@pytest.mark.parametrize(("scope", "host"), [("docker.io/library", "docker.io"), ("registry.test", "mirror.test")])
def test_a_mirror_gets_no_image_round_the_signature_policy(answers, tmp_path, scope, host):
    policy = {"default": [{"type": "insecureAcceptAnything"}], "transports": {"docker": {scope: [{"type": "reject"}]}}}
    (tmp_path / "policy.json").write_text(json.dumps(policy))
    answers.waiting = [{"layers": [LAYER]}, {}]
    remote = find(tmp_path, "debian", replace(PLACES, mirrors=("https://mirror.test/",)))
    assert answers.sources()[0] == f"docker://{host}/library/debian:latest"
    assert remote.image.layers[0].blob.repository == "docker.io/library/debian"


@pytest.mark.parametrize("is_same", [True, False])
def test_the_image_that_is_used_is_the_one_whose_signature_was_checked(answers, tmp_path, is_same):
    (tmp_path / "policy.json").write_text('{"default": [{"type": "signedBy"}]}')
    answers.waiting = [{"layers": [LAYER]}, {}, None]
    remote = find(tmp_path)
    (tmp_path / "digest").write_text(remote.digest if is_same else LAYER["digest"])
    refusal = contextlib.nullcontext() if is_same else pytest.raises(skopeo.Failed, match="changed")
    with refusal, remote.downloading(()):
        assert is_same
    assert answers.sources()[-1] == "docker://registry.test/app:latest"


@pytest.mark.parametrize("is_wanted", [True, False])
def test_a_layer_can_be_read_while_another_is_downloaded(answers, tmp_path, monkeypatch, is_wanted):
    answers.waiting = [{"layers": [LAYER, LAYER | {"digest": f"sha256:{'b' * 64}"}]}, {}]
    remote = find(tmp_path)
    first, second = remote.image.layers
    may_go_on = threading.Event()

    def download(_words, watch, **_):
        (tmp_path / "blobs/sha256" / ("a" * 64)).write_text("1")
        while not may_go_on.wait(0.01):
            watch()
        (tmp_path / "blobs/sha256" / ("b" * 64)).write_text("2")

    monkeypatch.setattr(skopeo, "run", download)
    with contextlib.suppress(KeyboardInterrupt), remote.downloading([first, second]):
        assert b"".join(first.read()) == b"1" and next(second.read()) == b""
        if not is_wanted:
            raise KeyboardInterrupt
        may_go_on.set()
        assert b"".join(second.read()) == b"2"
    assert (tmp_path / "blobs/sha256" / ("b" * 64)).exists() == is_wanted


@pytest.mark.parametrize(("available", "kept", "converted"), [(0, 0, 3), (1, 0, 3), (2, 2, 2), (4, 2, 2), (6, 6, 0)])
def test_a_push_converts_each_file_that_has_a_layer_which_the_registry_lacks(available, kept, converted):
    steps = [{"created_by": "ENV", "empty_layer": True}, *[{"created_by": "RUN"}] * 6]
    config = json.dumps({"rootfs": {"diff_ids": [*"abcdef"]}, "history": steps})
    image = Stored(Store("/s"), Entry("id", config, (LayerFile("x", 2), LayerFile("y", 3), LayerFile("z", 1))))
    assert uploads._split(image, available) == (kept, image.paths()[3 - converted :])
    sent = json.loads(exports.config_with(image, kept, ["new"] * converted))
    assert sent["rootfs"]["diff_ids"] == [*"abcdef"[:kept], *["new"] * converted]
    assert sum(not step.get("empty_layer") for step in sent["history"]) == kept + converted
