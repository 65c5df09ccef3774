"""Random stacks of layers, and a plain reference for the files that a stack has.

The reference unpacks each layer into a table of its own, and lays the tables on each other. The lab's tests hold it
against real Docker.
"""

import hashlib
import io
import json
import platform
import posixpath
import random
import tarfile
from dataclasses import dataclass, field

XATTR = "SCHILY.xattr."
NAMES = ["a", "a", "b", "b", "c"]
ODD_NAMES = ["x y", 'q"\\ r', "n\nl", "é", "\udcff", "-", "l" * 120]
CAPABILITY = (b"\x01\0\0\x02\0\x20" + bytes(14)).decode()
KINDS = ["file"] * 5 + ["directory"] * 3 + ["whiteout"] * 3 + ["opaque", "hard", "hard", "symbolic", "sparse", "fifo"]
TYPES = {"directory": tarfile.DIRTYPE, "symbolic": tarfile.SYMTYPE, "fifo": tarfile.FIFOTYPE, "hard": tarfile.LNKTYPE}


@dataclass(eq=False)
class File:
    """Hard links share one."""

    kind: str
    mode: int = 0o755
    owner: int = 0
    content: bytes = b""
    attributes: dict = field(default_factory=dict)
    is_opaque: bool = False


def _below(table, path):
    return [each for each in table if each.startswith(f"{path}/")]


def _real(table, path):
    """The path, with the table's links followed in all but its last name. None if Docker can't make it."""
    directory, name = posixpath.split(posixpath.normpath(f"/{path.lstrip('/')}"))
    done, has_followed = "", False
    for part in filter(None, directory.split("/")):
        done = f"{done}/{part}"
        if done in table and table[done].kind == "symbolic":
            done = posixpath.normpath(posixpath.join(posixpath.dirname(done), table[done].content.decode()))
            has_followed = True
        if done in table and table[done].kind != "directory":
            return None
        if done not in table and has_followed:
            return None
    return f"{done}/{name}"


def _put(table, info, content):
    path = _real(table, info.name)
    directory, name = posixpath.split(path)
    parent = directory
    while parent != "/":
        table.setdefault(parent, File("directory"))
        parent = posixpath.dirname(parent)
    if name == ".wh..wh..opq":
        table.get(directory, File("root")).is_opaque = True
        return
    if name.startswith(".wh.") or info.ischr():
        table[posixpath.join(directory, name.removeprefix(".wh."))] = File("whiteout")
        return
    kind = next((word for word, code in TYPES.items() if code == info.type), "file")
    if kind == "hard":
        file = table[_real(table, info.linkname)]
    elif kind == "directory" and path in table and table[path].kind == "directory":
        file = table[path]
    else:
        file = File(kind, content=content or info.linkname.encode())
    if table.get(path) is not file:
        for each in _below(table, path):
            del table[each]
    file.mode, file.owner = 0o777 if file.kind == "symbolic" else info.mode, info.uid
    file.attributes |= {key.removeprefix(XATTR): value for key, value in info.pax_headers.items() if XATTR in key}
    table[path] = file


def unpacked(archive):
    """One layer's table."""
    table = {}
    with tarfile.open(fileobj=io.BytesIO(archive + bytes(1024)), encoding="utf-8") as tar:
        for info in tar:
            if info.name.strip("./"):
                _put(table, info, tar.extractfile(info).read() if info.isreg() else b"")
    return table


def stacked(tables):
    files = {}
    for table in tables:
        for path, file in table.items():
            if file.kind != "directory" or file.is_opaque:
                for each in _below(files, path):
                    del files[each]
        files = {path: file for path, file in (files | table).items() if file.kind != "whiteout"}
    return files


def _for_any_root(attributes):
    """A capability's revision, and the id of its root, depend on the user namespace that it is read in."""
    return {
        name: value[:3] + value[4:20] if name == "security.capability" else value for name, value in attributes.items()
    }


def described(files):
    """What can be compared. The last item is the first of a file's hard links."""
    first = {}
    for path in sorted(files):
        first.setdefault(files[path], path)
    return {
        path: (
            file.kind,
            file.mode,
            file.owner,
            hashlib.sha256(file.content).hexdigest()[:12],
            _for_any_root(file.attributes),
            first[file],
        )
        for path, file in files.items()
    }


def reference(layers):
    return described(stacked(map(unpacked, layers)))


def _sparse(info, data):
    """GNU's format 1.0: a hole, the data, and a hole."""
    name, size = info.name, 3 * 4096
    info.pax_headers |= {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}
    info.pax_headers |= {"GNU.sparse.name": name, "GNU.sparse.realsize": str(size)}
    info.name = "GNUSparseFile.0/data"
    return f"2\n4096\n512\n{size}\n0\n".encode().ljust(512, b"\0") + data.ljust(512, b"!")


def _path(dice, top):
    names = [dice.choice(ODD_NAMES if dice.random() < 0.1 else NAMES) for _ in range(dice.randint(1, 3))]
    return posixpath.join(top, *names)


def _attributes(dice, kind):
    attributes = {}
    if kind in ("file", "sparse", "directory") and dice.random() < 0.3:
        attributes[XATTR + dice.choice(["user.one", "user.t w o"])] = dice.choice(["v", "two\nlines", "\udcfe"])
    if kind == "file" and dice.random() < 0.15:
        attributes[XATTR + "security.capability"] = CAPABILITY
    return attributes


def _link_to(dice, info, table, real):
    """Makes `info` a link to something in its layer. Returns whether Docker would take it."""
    if info.issym():
        directories = [path for path, file in table.items() if file.kind == "directory" and path.isascii()]
        target = dice.choice([*directories, "/nowhere"])
        info.linkname = dice.choice([target, posixpath.relpath(target, posixpath.dirname(real))])
        return True
    files = [path for path, file in table.items() if file.kind == "file" and not f"{path}/".startswith(f"{real}/")]
    if not files:
        return False
    target = dice.choice(files)
    info.linkname = target[1:]
    info.pax_headers = {XATTR + name: value for name, value in table[target].attributes.items()}
    if dice.random() < 0.8:
        info.mode, info.uid, info.gid = table[target].mode, table[target].owner, table[target].owner
    return table[target] is not table.get(real)


def _is_opaque(table, mark):
    return table.get(posixpath.dirname(mark), File("absent")).is_opaque


def _entry(dice, table, top, replaces):
    """The bytes of an entry that Docker accepts after those in `table`, or none."""
    kind, path = dice.choice(KINDS), _path(dice, top)
    name = {"opaque": f"{path}/.wh..wh..opq", "whiteout": "/.wh.".join(posixpath.split(path))}.get(kind, path)
    real = _real(table, name)
    if real is None or (kind == "whiteout" and _real(table, path) in table):
        return b""
    if not replaces and (real in table or (kind == "opaque" and _is_opaque(table, real))):
        return b""
    info = tarfile.TarInfo(dice.choice(["", "", "", "./", "/"]) + name.lstrip("/"))
    info.type = TYPES.get(kind, tarfile.REGTYPE)
    info.mode = dice.choice([0o755, 0o700, 0o1777] if kind == "directory" else [0o644, 0o600, 0o4755])
    info.uid = info.gid = dice.choice([0, 0, 70])
    info.pax_headers = _attributes(dice, kind)
    if kind in ("hard", "symbolic") and not _link_to(dice, info, table, real):
        return b""
    data = str(dice.random()).encode() if kind in ("file", "sparse") and dice.random() < 0.9 else b""
    if kind == "sparse":
        data = _sparse(info, data)
    info.size = len(data)
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8") + data + bytes(-len(data) % 512)


def random_layers(seed, tops=("",), most=6, replaces=True):
    """Each of `tops` is a directory with a stack of its own, so that one image can try many.

    With `replaces`, an entry may take the place of an earlier one in its layer, which Docker's overlay2 store refuses.
    """
    dice, layers = random.Random(seed), []
    for _ in range(dice.randint(2, most)):
        archive = b""
        for top in tops:
            own = b""
            for _ in range(dice.randint(0, 9)):
                own += _entry(dice, unpacked(own), top, replaces)
            archive += own
        layers.append(archive + bytes(1024))
    return layers


def layer(*entries):
    """Each entry is a name, or a name with a text or with TarInfo's attributes. A directory's name ends with /."""
    archive = b""
    for name, detail in ((each, "") if isinstance(each, str) else each for each in entries):
        info, data = tarfile.TarInfo(name), detail.encode() if isinstance(detail, str) else b""
        info.size = len(data)
        if name.endswith("/"):
            info.type, info.mode = tarfile.DIRTYPE, 0o755
        for key, value in detail.items() if isinstance(detail, dict) else ():
            setattr(info, key, value)
        archive += info.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % 512)
    return archive + bytes(1024)


def config(layers, **fields):
    digests = [f"sha256:{hashlib.sha256(each).hexdigest()}" for each in layers]
    usual = {"architecture": "amd64", "os": "linux", "config": {"Env": ["PATH=/bin:/usr/bin"]}}
    if platform.machine() == "aarch64":
        usual["architecture"] = "arm64"
    return json.dumps(usual | {"rootfs": {"type": "layers", "diff_ids": digests}} | fields).encode()


def image_archive(layers, name, **fields):
    """What `docker save` would write."""
    manifest = {"Config": "config.json", "RepoTags": [name], "Layers": [f"{n}.tar" for n in range(len(layers))]}
    files = {"config.json": config(layers, **fields), "manifest.json": json.dumps([manifest]).encode()}
    files |= dict(zip(manifest["Layers"], layers, strict=True))
    with io.BytesIO() as archive:
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path, data in files.items():
                info = tarfile.TarInfo(path)
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
        return archive.getvalue()


def layers_of(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        (manifest,) = json.load(tar.extractfile("manifest.json"))
        return [tar.extractfile(name).read() for name in manifest["Layers"]]
