"""The parsers behind Docker's other commands."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_docker.cli import network_flags, resource_flags
from slurm_docker.cli.docker_commands import output, template
from slurm_docker.common.errors import SdockerError
from slurm_docker.plan import enroot, references
from slurm_docker.wire.values import Image, Port

DATA = {"Id": "abc", "State": {"Running": True}, "Tags": ["a", "b"], "Ports": {"80/tcp": [{"HostPort": "8080"}]}}


def made_of(*parts):
    return st.lists(st.sampled_from(parts), max_size=14).map("".join)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("{{.ID}} {{ .State.Running }} {{.Tags}}", "abc true [a b]"),
        ("{{json .State}} {{.Tags | json}}", '{"Running":true} ["a","b"]'),
        ('{{(index (index .Ports "80/tcp") 0).HostPort}}', "8080"),
        ("{{range $port, $to := .Ports}}{{$port}}>{{range $to}}{{.HostPort}}{{end}}{{$.Id}}{{end}}", "80/tcp>8080abc"),
        ('{{if eq .Id "x"}}1{{else if .State.Running}}2{{else}}3{{end}} {{- join .Tags ","}}', "2a,b"),
        ('{{with .State}}{{printf "%5v|" .Running}}{{end}}', " true|"),
    ],
)
def test_templates(text, wanted):
    assert template.render(text, DATA) == wanted


@given(
    made_of(
        "{{", "}}", ".Id", ".Tags", ".X", " ", "(", ")", "|", '"', "range ", "if ", "end", "else", "index ", "0", "$"
    )
)
def test_any_template_is_rendered_or_refused(text):
    try:
        assert isinstance(template.render(text, DATA), str)
    except SdockerError as error:
        assert error.hint


def test_tables_and_sizes_look_like_dockers():
    table = output.table([{"A": "a long value", "B": "1"}], "table {{.A}}\\t{{.B}}", {"A": "NAME", "B": "SIZE"})
    assert table == "NAME           SIZE\na long value   1\n"
    assert (output.size(1_234_567), output.size(1_234_567, binary=True)) == ("1.23MB", "1.177MiB")


def test_port_spellings():
    texts = ["80", "81:82/tcp", "127.0.0.1::83", "[::1]:84:85", "90-91:100-101", "10.0.0.1:86:87"]
    assert network_flags.ports(texts, "bridge") == tuple(
        Port(*port)
        for port in [
            ("", 0, 80),
            ("", 81, 82),
            ("127.0.0.1", 0, 83),
            ("::1", 84, 85),
            ("", 90, 100),
            ("", 91, 101),
            ("10.0.0.1", 86, 87),
        ]
    )


@given(made_of(*":-./[]0189,=", "udp", "65536", "/dev/", "nvidia.com/gpu="))
def test_narrowing_values_are_read_or_refused(text):
    for parser in (resource_flags.cpu_count, resource_flags.cpuset, lambda value: resource_flags.devices([value])):
        with contextlib.suppress(SdockerError):
            parser(text)
    with contextlib.suppress(SdockerError):
        assert all(0 < port.inside < 65536 > port.outside for port in network_flags.ports([text], "bridge"))


@given(
    st.sampled_from(["a", "a/b-c:1.0", "localhost:5000/x__y:v", f"r.example/a/b@sha256:{'0' * 64}"]), st.integers(0, 99)
)
def test_a_private_tag_is_one_users_name(text, uid):
    name = references.parse(text)
    tag = references.private_tag(uid, name)
    assert str(references.of_private_tag(uid, tag)) == str(name) and str(references.parse(tag)) == tag
    assert references.of_private_tag(uid + 1, tag) is None and references.of_private_tag(uid * 10 + 1, tag) is None


WORDS = st.lists(st.text("a '\"$\n@", min_size=1), max_size=3).map(tuple)


@given(st.dictionaries(st.sampled_from("AB"), st.text("a ='\"#")), WORDS, WORDS, st.sampled_from(["/", "/a b"]))
def test_an_images_settings_survive_a_sqsh(env, entrypoint, command, workdir):
    image = Image("", "", env, entrypoint, command, workdir)
    files = enroot.settings_files(image)
    assert enroot.settings(files["etc/environment"], files["etc/rc"]) == image
