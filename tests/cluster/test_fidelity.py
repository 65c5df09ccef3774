"""An image has the files here that it has in Docker, whichever way it has taken through a store."""

import json
import secrets
import stat
import tarfile

import pytest
from lab import build, nodes, overrides, stacks
from lab.driving import PROGRAMS, until

STORE = "export SDOCKER_STORE=$PWD/store"
KINDS = {stat.S_IFDIR: "directory", stat.S_IFLNK: "symbolic", stat.S_IFIFO: "fifo", stat.S_IFREG: "file"}
TOPS = [f"t/{number}" for number in range(40)]
SHOW = "/tree /t"


@pytest.fixture
def owner(users):
    return users("user1", STORE)


def text(digits):
    return bytes.fromhex(digits).decode(errors="surrogateescape")


def parsed(output):
    inodes, files = {}, {}
    for line in output.splitlines():
        path, mode, *rest = line.split(" ")
        assert mode != "ghost", text(path)
        uid, inode, content, *attributes = rest
        kind, permissions = KINDS[stat.S_IFMT(int(mode, 8))], stat.S_IMODE(int(mode, 8))
        file = stacks.File(kind, permissions, int(uid), bytes.fromhex(content[1:]))
        file.attributes = dict(map(text, each.split("=")) for each in attributes)
        files[text(path)] = inodes.setdefault(inode, file)
    return stacks.described(files)


def base_layer(user):
    with open(PROGRAMS / "tree.c") as source:
        nodes.admin("node1", "gcc", "-static", "-xc", "-", "-o", f"{user.directory}/tree", stdin=source)
    program = (user.files / "tree").read_bytes()
    info = tarfile.TarInfo("tree")
    info.mode, info.size = 0o755, len(program)
    return info.tobuf() + program + bytes(-len(program) % 512 + 1024)


def in_docker(docker, bring, name):
    lines = docker.out(f"({bring}) >&2 && docker run --rm {name} {SHOW} && docker rmi {name} >&2").splitlines()
    # Docker lists a whiteout that hides nothing as a broken entry. We must not.
    return parsed("\n".join(line for line in lines if not line.endswith(" ghost")))


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))])
def test_random_layers_give_dockers_files(owner, docker, seed):
    name = f"node1:5000/test/{secrets.token_hex(4)}:1"
    layers = [base_layer(owner), *stacks.random_layers(seed, TOPS, replaces=False)]
    for user in (owner, docker):
        user.write("image.tar", stacks.image_archive(layers, name))
    wanted = in_docker(docker, "docker load -qi image.tar", name)
    # Docker itself can't push a layer that has a sparse file.
    docker.out(f"skopeo --insecure-policy copy -q --dest-tls-verify=0 docker-archive:image.tar docker://{name}")
    assert wanted == {path: file for path, file in stacks.reference(layers).items() if path != "/tree"}

    owner.write("base.tar", stacks.image_archive(layers[:2], "base"))
    for bring in (f"sdocker pull -q {name}", "sdocker load -i base.tar; sdocker load -i image.tar"):
        assert parsed(owner.out(f"rm -rf store; ({bring}) >&2; srun sdocker run -u 0 {name} {SHOW}")) == wanted

    owner.out(f"sdocker save -o a.tar {name}; sdocker save -o a.sqsh {name}")
    assert parsed(owner.out(f"srun sdocker run -u 0 ./a.sqsh {SHOW}")) == wanted
    docker.write("a.tar", (owner.files / "a.tar").read_bytes())
    assert in_docker(docker, "docker load -qi a.tar", name) == wanted

    owner.job(f"sdocker run --name c -u 0 {name} /tree /tree; sdocker export -o flat.tar c")
    exported = stacks.reference([(owner.files / "flat.tar").read_bytes()])
    assert {path: file for path, file in exported.items() if f"{path}/".startswith("/t/")} == wanted

    with overrides.replaced("/dev/fuse", None):
        unpacked = parsed(owner.out(f"srun sdocker run {name} {SHOW}"))
    for path, (kind, mode, _, content, attributes, first) in wanted.items():
        attributes.pop("security.capability", None)
        assert unpacked.pop(path) == (kind, mode, owner.uid, content, attributes, first)
    assert not unpacked


def test_a_removed_directory_takes_nothing_else_with_it(owner):
    lines = owner.job("""
    sdocker run --name a1 lab/busybox mkdir /build; sdocker commit a1 a1 > id
    sdocker run --name a2 a1 rm -r /build; sdocker commit -p a2 a2 > id
    sdocker save -o a.sqsh a2; sdocker run ./a.sqsh sh -c 'ls -d /bin/sh /build 2> /dev/null; true'
    """)
    assert lines == ["/bin/sh"]


@pytest.mark.parametrize(("caller", "flags"), [("user1", "-u 0"), ("user1", ""), ("user2", "-u 0"), ("user2", "")])
def test_a_commit_keeps_attributes_and_links(users, caller, flags):
    user = users(caller, STORE)
    attributes = {f"{stacks.XATTR}security.capability": stacks.CAPABILITY, f"{stacks.XATTR}user.note": "kept"}
    layer = stacks.layer(*((name, {"pax_headers": attributes}) for name in ("same", "moved")), "old/", "old/file")
    busybox = build.image("lab/busybox").read_bytes()
    user.write("image.tar", stacks.image_archive([busybox, layer], "a"))
    user.job(f"""
    sdocker load -i image.tar
    sdocker run --name c {flags} a sh -ec 'mv /moved /there; rm -r /old; mkdir /old; echo x > /x; ln /x /old/x'
    sdocker commit c b; sdocker save -o b.tar b
    """)
    files = stacks.stacked(map(stacks.unpacked, stacks.layers_of((user.files / "b.tar").read_bytes())))
    wanted = {"security.capability": stacks.CAPABILITY, "user.note": "kept"}
    assert files["/same"].attributes == files["/there"].attributes == wanted
    assert files["/x"] is files["/old/x"] and not {"/moved", "/old/file"} & {*files}


def test_a_commit_of_a_busy_container_has_only_bytes_that_were_written(owner):
    count = "sdocker run busy sh -c 'tr -d x < /data | wc -c'"
    lines = owner.job(f"""
    sdocker tag lab/busybox base
    head -c 30000000 /dev/zero | tr '\\0' x > x
    sdocker run -d --name c base sh -c 'while :; do cat x > /data; done' > id
    until sdocker exec c test -e /data; do sleep 0.1; done
    for n in 1 2 3 4; do sdocker commit c busy > id; {count}; done
    sdocker exec c sh -c 'rm /data; until [ -e /data ]; do sleep 0.1; done; echo goes on'
    for n in $(seq 30); do
        sdocker commit --pause=false c busy > id 2> refusal || break; {count}
    done | sort -u > unpaused
    """)
    assert lines == ["0"] * 4 + ["goes on"]
    # The control: without the pause the file does change under the reader, and that is never stored.
    assert "stop the container first" in owner.read("refusal") and owner.read("unpaused") in ("", "0\n")


def test_a_commit_that_is_killed_lets_the_container_go_on(owner):
    lines = owner.job("""
    sdocker tag lab/busybox base
    sdocker run -d --name c base sh -c 'head -c 200000 /dev/zero > /large; exec sleep 601' > id
    until pid=$(pgrep -xf 'sleep 601'); do sleep 0.1; done
    mkfifo pipe; exec 3<> pipe
    sdocker export c > pipe &
    until [[ $(ps -o stat= $pid) = T* ]]; do sleep 0.1; done
    kill -KILL $!
    while [[ $(ps -o stat= $pid) = T* ]]; do sleep 0.1; done
    sdocker exec c echo awake
    """)
    assert lines == ["awake"]


def test_a_digest_is_a_name_like_any_other(owner, docker):
    name = f"node1:5000/test/{secrets.token_hex(4)}"
    docker.out(f"docker tag lab/busybox {name}; docker push -q {name}; docker rmi {name}")
    (digest,) = json.loads(owner.out(f"sdocker pull -q {name} >&2; sdocker inspect {name}"))[0]["RepoDigests"]
    assert owner.out(f"srun sdocker run --pull never {digest} echo offline") == "offline"
    owner.out(f"sdocker history {digest}; sdocker save -o a.tar {digest}; sdocker tag {digest} {name}:kept")
    assert (
        owner.out(f"sdocker rmi {name} >&2; sdocker inspect -f '{{{{json .RepoDigests}}}}' {digest}") == f'["{digest}"]'
    )
    until(lambda: not owner.out("squeue --noheader"), "the job that has pinned it to end")
    assert "Deleted" in owner.out(f"sdocker rmi {digest}") and name not in owner.out("sdocker images")


def test_a_purged_file_is_fetched_again_or_named(owner, docker):
    name = f"node1:5000/test/{secrets.token_hex(4)}"
    docker.out(f"docker tag lab/busybox {name}; docker push -q {name}; docker rmi {name}")
    owner.out(f"sdocker pull -q {name}; sdocker tag {name} mine; truncate -s 5000 store/layers/*")
    owner.refused("srun sdocker run mine true", "missing or cut short", "purged")
    assert "Downloaded newer" in owner.out(f"sdocker pull {name}")
    assert owner.out(f"rm store/layers/*; srun sdocker run {name} echo again") == "again"
