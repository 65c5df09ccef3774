"""Reading images from archives, and what is changed in them on saving."""

import bz2
import gzip
import json
import lzma

import pytest

from slurm_docker.common import streams
from slurm_docker.common.errors import SdockerError
from slurm_docker.common.units import architecture
from slurm_docker.images import archives, enroot_files
from slurm_docker.wire.values import Image

NAME, TAG = archives.NAME_KEYS
DOCKERS = {
    "manifest.json": [{"Config": "config", "Layers": ["./plain", "packed"], "RepoTags": ["a:1"]}],
    "config": b"{}",
    "plain": b"one",
    "packed": gzip.compress(b"two"),
}


def tar(files, uid=0):
    """Whatever is not bytes goes in as JSON."""
    chunks = []
    for name, content in files.items():
        chunks += streams.file_entry(name, content if isinstance(content, bytes) else json.dumps(content).encode(), uid)
    return b"".join(chunks) + streams.TAR_END


def untar(chunks):
    return {info.name: b"".join(content) for info, content in streams.entries(chunks)}


@pytest.fixture
def read(tmp_path):
    def images_in(data):
        (tmp_path / "image.tar").write_bytes(data)
        with archives.opened(str(tmp_path / "image.tar")) as images:
            return [
                ([*image.names], image.config, [(layer.size, b"".join(layer.read())) for layer in image.layers])
                for image in images
            ]

    return images_in


def oci(annotations, platform):
    """An image for two platforms, and a descriptor whose blob was not saved."""
    manifests = [{"digest": "sha256:image", "platform": {"architecture": name}} for name in ("other", platform)]
    return {
        "index.json": {"manifests": [{"digest": "sha256:list", "annotations": annotations}, {"digest": "sha256:gone"}]},
        "blobs/sha256/list": {"manifests": manifests},
        "blobs/sha256/image": {"config": {"digest": "sha256:config"}, "layers": [{"digest": "sha256:layer"}]},
        "blobs/sha256/config": b"{}",
        "blobs/sha256/layer": b"one",
    }


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_dockers_archive_reads_the_same_however_compressed(compress, read):
    assert read(compress(tar(DOCKERS))) == [(["a:1"], b"{}", [(3, b"one"), (None, b"two")])]


@pytest.mark.parametrize(
    ("annotations", "names"),
    [({NAME: "r.io/a:1", TAG: "b:2"}, ["r.io/a:1"]), ({TAG: "b:2"}, ["b:2"]), ({TAG: "2"}, [])],
)
def test_an_oci_archive_gives_this_platforms_image(annotations, names, read):
    assert read(tar(oci(annotations, architecture()))) == [(names, b"{}", [(3, b"one")])]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        pytest.param(b"text", "", id="no tar"),
        pytest.param(gzip.compress(tar(DOCKERS))[:-20], "", id="cut short"),
        pytest.param(tar({"a": b""}), "it has no manifest.json", id="no listing"),
        pytest.param(tar(oci({}, "other")), "it has no image for", id="other platform"),
        pytest.param(tar(DOCKERS | {"packed": DOCKERS["packed"][:-9]}), "", id="damaged layer"),
    ],
)
def test_damage_is_reported(data, reason, read):
    with pytest.raises(SdockerError, match=f"is not an image: {reason}"):
        read(data)


def test_a_sqsh_keeps_the_containers_files_and_gets_its_settings():
    own = {"usr/bin/nvidia-smi": b"", "etc/environment": b"A=1\nB=2\n"}
    saved = untar(streams.archive(enroot_files._for_saving([tar(own)], Image("", "", {"A": "1", "C": "3"}))))
    assert {*saved} == {*own, "etc/rc"} and saved["etc/environment"] == b"A=1\nC=3\nB=2\n"
