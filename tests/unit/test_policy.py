import contextlib
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_docker.cli import spank
from slurm_docker.common.errors import SdockerError
from slurm_docker.plan import references
from slurm_docker.wire import config
from slurm_docker.wire.values import Mount

EXAMPLE = (Path(__file__).parents[2] / "conf/config.toml").read_text()
DIGEST = f"@sha256:{'0' * 64}"


def test_the_example_shows_every_key_with_its_default():
    assert config.parse(re.sub(r"^#(?=\w)", "", EXAMPLE, flags=re.M).encode()) == config.Config()
    keys = [key for section in vars(config.Config()).values() for key in getattr(section, "__dict__", ())]
    assert sorted(re.findall(r"^#(\w+) =", EXAMPLE, re.M)) == sorted(keys)


def test_keys_that_have_lost_their_meaning_are_passed_over():
    text = b"[docker]\nspare_sandboxes = 0\nspare_containers = false\n[images]\nbuild = true\nevict_below = '1g'\n"
    text += b"[registries]\nshared = []\n[stores]\ncache_per_user = '9g'"
    assert config.parse(text) == config.Config()


@pytest.mark.parametrize(
    ("allowed", "now"),
    [('"host", "fabric"', ("host", "bridge")), ('"bridge", "a"', ("bridge",)), ('"none"', ("none",))],
)
def test_a_network_of_the_sites_docker_becomes_the_bridge(allowed, now):
    assert config.parse(f"[networks]\nallow = [{allowed}]".encode()).networks.allow == now


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_the_same_however_saved(encoding):
    assert config.parse('\r\n[images]\r\n\r\ndeny = ["a"]'.encode(encoding)).images.deny == ("a",)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[imagess]", "imagess did you mean images?"),
        ("[[mounts.site]]\nsorce = '/a'", "mounts.site.sorce did you mean source?"),
        ("[images]\nallow = 'a'", "images.allow must be a list"),
        ("[gpus]\nroute = 'cid'", "gpus.route must be one of auto"),
        ("[limits]\ncontainers_per_user = 0", "limits.containers_per_user must be between"),
        ("[mounts]\nroots = ['data']", "mounts.roots: 'data'"),
        ("[images]\ndeny = ['a/*/b']", "images.deny: 'a/*/b'"),
        ("[registries]\nallow = ['https://a.io']", "registries.allow"),
        ("[environment]\nA = 1", "environment.A must be a string"),
        ("version = 2", "version = 2"),
        ("a = ", "not valid TOML"),
    ],
)
def test_errors_name_the_key(text, words):
    with pytest.raises(SdockerError) as caught:
        references.checked(config.parse(text.encode()))
    assert words in f"{caught.value.message} {caught.value.hint}"


def allowed(image, **rules):
    return references.refusal(references.parse(image), config.Config(images=config.Images(**rules))) is None


@pytest.mark.parametrize(
    ("rule", "matching", "others"),
    [
        ("nvcr.io", ["nvcr.io/a", "NVCR.io:443/a"], ["nvcr.io.evil.com/a", "nvcr.io:8443/a", "evil.com/nvcr.io/a"]),
        ("nvcr.io/nvidia", ["nvcr.io/nvidia/pytorch:1"], ["nvcr.io/nvidia-fake/x", "nvidia/x"]),
        ("ubuntu", ["ubuntu:1", "docker.io/library/ubuntu"], ["ubuntu2", "a/ubuntu"]),
        ("docker.io/library/*", ["debian"], ["a/debian"]),
        ("ubuntu:24.04", ["ubuntu:24.04"], ["ubuntu", "ubuntu:24.04.1"]),
        ("host:5000", ["host:5000/a"], ["host:50001/a"]),
    ],
)
def test_rules_match_by_component(rule, matching, others):
    for image in matching + others:
        assert allowed(image, allow=(rule,)) == (image in matching) != allowed(image, deny=(rule,)), image


def test_a_digest_cannot_borrow_a_tag():
    assert not allowed(f"ubuntu:24.04{DIGEST}", allow=("ubuntu:24.04",))
    assert not allowed(f"ubuntu{DIGEST}", deny=("ubuntu:14.04",))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("nvcr.io#a/b:1", "nvcr.io/a/b:1"),
        ("docker://me@r.io\\#a", "r.io/a"),
        (f"a{DIGEST}", f"a{DIGEST}"),
        (f"a/b{DIGEST}", f"a/b{DIGEST}"),
    ],
)
def test_pyxis_image_names(text, name):
    assert spank.image_name(text) == (name, False)


def test_pyxis_mounts():
    assert spank.mount("./a b:/b:ro+rprivate", "/h", "--x") == Mount("bind", "/b", "/h/a b", read_only=True)


@given(st.text("a./:+,#@ro"))
def test_pyxis_parsers_never_crash(text):
    with contextlib.suppress(SdockerError):
        mount = spank.mount(text, "/h", "--x")
        assert mount is None or mount.target.startswith("/")
    with contextlib.suppress(SdockerError):
        reference = references.parse(spank.image_name(text)[0])
        assert str(references.parse(str(reference))) == str(reference)
