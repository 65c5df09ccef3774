"""The store's own rules: names, versions, cleaning and changes of settings."""

import hashlib
import io
import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab import stacks

from slurm_docker.common import streams
from slurm_docker.common.errors import SdockerError
from slurm_docker.images import cleanup, configs, cuts, index, instructions, places, writers
from slurm_docker.images.index import Store
from slurm_docker.images.packed import Layer, Packed
from slurm_docker.wire.config import Config

NAME = "docker.io/library/image:latest"


def packed(*contents, **config):
    archives = [stacks.layer((text, text)) for text in contents]
    rootfs = {"diff_ids": [f"sha256:{hashlib.sha256(each).hexdigest()}" for each in archives]}
    layers = [Layer(lambda each=each: streams.chunks_of(io.BytesIO(each))) for each in archives]
    return Packed(json.dumps({"rootfs": rootfs} | config).encode(), layers, ["image"])


@pytest.fixture
def store(tmp_path):
    if not shutil.which("tar2sqfs"):
        pytest.skip("needs squashfs-tools-ng")
    return Store(str(tmp_path))


def add(store, image, name=NAME, digest=""):
    with writers.opened(store, places.of_node(Config())) as writer:
        return writer.name(writer.add_packed(image), name, digest)


def test_a_rebuild_comes_to_write_only_what_changed(store):
    first, second, third = (add(store, packed("a", "b", last)).entry.files for last in "xyz")
    assert [[file.layers for file in files] for files in (first, second, third)] == [[3], [2, 1], [2, 1]]
    assert second[0] == third[0] and cleanup.collect(store) and len(os.listdir(f"{store.path}/layers")) == 2


@pytest.mark.parametrize(
    ("image", "words"),
    [
        (packed("a", architecture="s390x"), "is for linux/s390x"),
        (Packed(b"[]", []), "malformed"),
        (packed("a", config={"Env": [1]}), "malformed"),
        (Packed(packed("a").config, packed("b").layers), "is not the sha256"),
        (Packed(packed("a", "b").config, packed("a").layers), "has 1 layers"),
        (Packed(packed("a").config, [Layer(lambda: iter([next(packed("a").layers[0].read())[:513]]))]), "is not the"),
    ],
)
def test_a_bad_image_leaves_the_store_as_it_was(store, image, words):
    with pytest.raises(SdockerError, match=words):
        add(store, image)
    assert [files for _, _, files in os.walk(store.path) if files] == []


def test_a_name_means_the_right_image_for_each_architecture(store, monkeypatch):
    def on(machine):
        for module in (index, writers, configs):
            monkeypatch.setattr(module, "architecture", lambda: machine)

    stored = {}
    for machine in ("amd64", "arm64"):
        on(machine)
        assert store.find(NAME) is None
        stored[machine] = add(store, packed(machine, architecture=machine))
    assert store.find(stored["amd64"].entry.id) is None
    cleanup.unname(store, NAME)
    assert cleanup.collect(store) and not stored["arm64"].is_whole()
    on("amd64")
    assert store.find(NAME).entry == stored["amd64"].entry and stored["amd64"].is_whole()


def test_a_digest_names_an_image_only_in_its_repository(store):
    digest = "sha256:" + "1" * 64
    stored = add(store, packed("a"), digest=digest)
    assert store.find(f"docker.io/library/image@{digest}").entry == stored.entry
    for other in (f"docker.io/library/imag@{digest}", f"docker.io/library/image@{digest[:-1]}2"):
        assert store.find(other) is None


@pytest.mark.parametrize(
    ("megabytes", "ends"),
    [
        ([], {0}),
        ([1, 1, 1], {3}),
        ([120, 1, 1], {1, 3}),
        ([9, 9, 9, 9, 500], {2, 4, 5}),
        ([20, 900, 30, 800, 700, 40, 600, 500, 1], {2, 4, 5, 7, 8, 9}),
    ],
)
def test_large_layers_end_a_file(megabytes, ends):
    assert cuts.ends([size * 2**20 for size in megabytes]) == ends


def test_a_stack_is_shortened_without_its_large_files():
    assert cuts.files_to_join([9000, 900, 800, 1, 2, 1, 1, 1, 1]) == 6
    assert cuts.files_to_join([2**power for power in range(27, 0, -3)]) == 2


def test_nothing_is_removed_while_a_writer_may_count_on_it(store):
    stored = add(store, packed("a"))
    cleanup.unname(store, stored.name.name)
    with writers.opened(store, places.of_node(Config())):
        assert cleanup.collect(store) is None and os.path.exists(stored.paths()[0])
    assert cleanup.collect(store) and not os.path.exists(stored.paths()[0])


def test_what_a_killed_cleaner_set_aside_is_put_back(store):
    (path,) = add(store, packed("a")).paths()
    os.rename(path, path + cleanup.TRASH)
    assert cleanup.collect(store) == 0 and os.path.exists(path)


def test_changes():
    lines = ("ENV PATH=/a:$PATH B='x y'", "env C two words", 'CMD ["a"]', "ENTRYPOINT b c", "WORKDIR d", "EXPOSE 80")
    assert instructions.apply({"Env": ["PATH=/bin"], "WorkingDir": "/w"}, lines) == {
        "Env": ["PATH=/a:/bin", "B=x y", "C=two words"],
        "Cmd": ["a"],
        "Entrypoint": ["/bin/sh", "-c", "b c"],
        "WorkingDir": "/w/d",
        "ExposedPorts": {"80/tcp": {}},
    }


@given(st.sampled_from(["ENV", "LABEL", "CMD", "VOLUME", "RUN", ""]), st.text("a= \"'[]$\\"))
def test_any_change_is_applied_or_refused(word, text):
    try:
        assert len(instructions.apply({}, (f"{word} {text}",))) <= 1
    except SdockerError as error:
        assert "--change" in error.message
