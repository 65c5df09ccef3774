"""Merging layers, against a model that applies them one after another, and the store's own rules."""

import hashlib
import io
import json
import os
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_docker.common import streams
from slurm_docker.common.errors import SdockerError
from slurm_docker.store import changing, cleaning, layering, places, writing
from slurm_docker.store.index import Store
from slurm_docker.store.packed import Layer, Packed
from slurm_docker.wire.config import Config

PATHS = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
KINDS = st.sampled_from(["file", "file", "directory", "whiteout", "opaque", "link"])
LAYERS = st.lists(st.lists(st.tuples(PATHS, KINDS), max_size=6), min_size=1, max_size=4)


def parents(path):
    return [path[:index] for index, letter in enumerate(path) if letter == "/"]


def well_formed(entries, number):
    """Each as its name, its type and its content or target. Nothing in it lies below a file."""
    layer, files, directories = [], {}, set()
    for position, (path, kind) in enumerate(entries):
        is_leaf = kind in ("file", "link")
        if files.keys() & {*parents(path), *[path] * (kind != "file")} or (is_leaf and path in directories):
            continue
        directories |= {*parents(path), *[path] * (kind in ("directory", "opaque"))}
        if kind == "link" and files:
            files[path] = None
            layer.append((path, tarfile.LNKTYPE, next(iter(files))))
        elif kind == "file" and not any(each[1] == tarfile.LNKTYPE for each in layer):
            files[path] = None
            layer.append((path, tarfile.REGTYPE, f"{number}.{position}"))
        elif not is_leaf:
            names = {"opaque": f"{path}/.wh..wh..opq", "whiteout": f"{path[:-1]}.wh.{path[-1]}", "directory": path}
            layer.append((names[kind], tarfile.DIRTYPE if kind == "directory" else tarfile.REGTYPE, ""))
    return layer


def source(layer):
    def members():
        for name, kind, text in layer:
            info = layering.special(name, kind, 0o644)
            info.linkname, info.size = (text, 0) if kind == tarfile.LNKTYPE else ("", len(text))
            yield info, [text.encode()] * bool(info.size)

    return members


def applied(tree, layer):
    """A directory's content is None."""

    def remove(path, itself=True):
        for known in [each for each in tree if each.startswith(f"{path}/") or (itself and each == path)]:
            del tree[known]

    tree = dict(tree)
    for name, _, _ in layer:
        if ".wh." in name:
            remove(name.removesuffix("/.wh..wh..opq").replace(".wh.", ""), itself=not name.endswith("opq"))
    for name, kind, text in layer:
        for directory in [*parents(name), *[name] * (kind == tarfile.DIRTYPE)]:
            tree[directory] = None
        if ".wh." not in name and kind != tarfile.DIRTYPE:
            content = tree[text] if kind == tarfile.LNKTYPE else text
            remove(name)
            tree[name] = content
    return tree


def merged(layers, is_base):
    """As one layer in OCI's form."""
    merge, result = layering.Merge([*map(source, layers)], is_base, layering.UNLIMITED), []

    def consume():
        result.clear()
        for info, content in streams.entries(merge.archive()):
            if info.ischr():
                result.append((f"{info.name[:-1]}.wh.{info.name[-1]}", tarfile.REGTYPE, ""))
                continue
            result.append((info.name, info.type, info.linkname or b"".join(content).decode()))
            result.extend([(f"{info.name}/.wh..wh..opq", tarfile.REGTYPE, "")] * bool(info.pax_headers))

    merge.run(consume)
    return result


@given(LAYERS, st.integers(0, 3))
@settings(max_examples=1500)
def test_merged_layers_give_the_same_tree(drawn, split):
    layers = [well_formed(entries, number) for number, entries in enumerate(drawn)]
    wanted = {}
    for layer in layers:
        wanted = applied(wanted, layer)
    assert applied(applied({}, merged(layers[:split], True)), merged(layers[split:], False)) == wanted


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ([("../x", tarfile.REGTYPE, "")], "leads out"),
        ([("a", tarfile.SYMTYPE, ""), ("a/x", tarfile.REGTYPE, "")], "no directory"),
        ([("a", tarfile.LNKTYPE, "absent")], "hard link"),
    ],
)
def test_a_layer_that_cannot_be_is_refused(layer, words):
    with pytest.raises(SdockerError, match=words):
        merged([layer], True)


def packed(*contents, **config):
    archives = [b"".join(streams.archive(source([(text, tarfile.REGTYPE, text)])())) for text in contents]
    rootfs = {"diff_ids": [f"sha256:{hashlib.sha256(each).hexdigest()}" for each in archives]}
    layers = [Layer(lambda each=each: streams.chunks_of(io.BytesIO(each))) for each in archives]
    return Packed(json.dumps({"rootfs": rootfs} | config).encode(), layers, ["image"])


@pytest.fixture
def store(tmp_path, monkeypatch):
    def pack(path, archive, _):
        with open(path, "wb") as file:
            file.writelines(archive)

    monkeypatch.setattr(layering, "pack", pack)
    return Store(str(tmp_path))


def add(store, image):
    with writing.opened(store, places.of_node(Config(), {})) as writer:
        return writer.name(writer.add_packed(image), "docker.io/library/image:latest")


def test_a_rebuild_comes_to_write_only_what_changed(store):
    first, second, third = (add(store, packed("a", "b", last)).entry.files for last in "xyz")
    assert [[file.layers for file in files] for files in (first, second, third)] == [[3], [2, 1], [2, 1]]
    assert second[0] == third[0] and cleaning.collect(store) and len(os.listdir(f"{store.path}/layers")) == 2


@pytest.mark.parametrize(
    ("image", "words"),
    [
        (packed("a", architecture="s390x"), "is for linux/s390x"),
        (Packed(b"[]", []), "malformed"),
        (packed("a", config={"Env": [1]}), "malformed"),
        (Packed(packed("a").config, packed("b").layers), "is not the sha256"),
        (Packed(packed("a", "b").config, packed("a").layers), "has 1 layers"),
        (Packed(packed("a").config, [Layer(lambda: iter([next(packed("a").layers[0].read())[:512]]))]), "is not the"),
    ],
)
def test_a_bad_image_leaves_the_store_as_it_was(store, image, words):
    with pytest.raises(SdockerError, match=words):
        add(store, image)
    assert [files for _, _, files in os.walk(store.path) if files] == []


def test_nothing_is_removed_while_a_writer_may_count_on_it(store):
    stored = add(store, packed("a"))
    cleaning.unname(store, stored.name.name)
    with writing.opened(store, places.of_node(Config(), {})):
        assert cleaning.collect(store) is None and os.path.exists(stored.paths()[0])
    assert cleaning.collect(store) and not os.path.exists(stored.paths()[0])


def test_what_a_killed_cleaner_set_aside_is_put_back(store):
    (path,) = add(store, packed("a")).paths()
    os.rename(path, path + cleaning.TRASH)
    assert cleaning.collect(store) == 0 and os.path.exists(path)


@pytest.mark.parametrize("host", ["localhost:5000", "127.0.0.2", "[::1]:5000", "a.localhost", "0.0.0.0:80"])
def test_a_loopback_registry_is_never_shared(host):
    info = {"RegistryConfig": {"IndexConfigs": {host: {}, "site:5000": {}}}}
    assert not places.is_shared(host, Config(), info) and places.is_shared("site:5000", Config(), info)


def test_changes():
    lines = ("ENV PATH=/a:$PATH B='x y'", "env C two words", 'CMD ["a"]', "ENTRYPOINT b c", "WORKDIR d", "EXPOSE 80")
    assert changing.apply({"Env": ["PATH=/bin"], "WorkingDir": "/w"}, lines) == {
        "Env": ["PATH=/a:/bin", "B=x y", "C=two words"],
        "Cmd": ["a"],
        "Entrypoint": ["/bin/sh", "-c", "b c"],
        "WorkingDir": "/w/d",
        "ExposedPorts": {"80/tcp": {}},
    }


@given(st.sampled_from(["ENV", "LABEL", "CMD", "VOLUME", "RUN", ""]), st.text("a= \"'[]$\\"))
def test_any_change_is_applied_or_refused(word, text):
    try:
        assert len(changing.apply({}, (f"{word} {text}",))) <= 1
    except SdockerError as error:
        assert "--change" in error.message
