"""An image's users, and the container's passwd and group files: the image's, with the caller in front."""

import re

from ..common.errors import SdockerError
from ..wire.values import Account, Identity

ROOT = Account(0, 0, "root", "/root")
# The ways to name it that need no look into the image.
ROOT_NAMES = ("0", "root", "0:0", "0:root", "root:0", "root:root")
# With one uid, apt would change to its own user for downloads, and notice that it can't.
APT_FILE, APT_SETTING = "/etc/apt/apt.conf.d/99sdocker-root", b'APT::Sandbox::User "root";\n'


def _is_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,10}", text)) and int(text) < 2**32 - 1


def _entry(text: str, wanted: str, fields: int, ids: int) -> list[str] | None:
    """Returns the fields of the first line that has this id or name."""
    column = 2 if _is_id(wanted) else 0
    for line in text.splitlines():
        entry = line.split(":")
        if len(entry) >= fields and all(map(_is_id, entry[2 : 2 + ids])) and entry[column] == wanted:
            return entry
    return None


def find(wanted: str, passwd_text: str, group_text: str) -> Account:
    """Looks up USER[:GROUP] as Docker does. A number needs no entry."""
    user, _, group_name = wanted.partition(":")
    if entry := _entry(passwd_text, user, fields=6, ids=2):
        account = Account(int(entry[2]), int(entry[3]), entry[0][:256], entry[5][:4096])
    elif user in ROOT_NAMES:
        account = ROOT
    elif _is_id(user):
        account = Account(int(user), 0, user, "/")
    else:
        raise SdockerError(f"--user: the image has no user {user[:80]}", "name one in its /etc/passwd, or a number")
    if group_name and not _is_id(group_name):
        if not (entry := _entry(f"{group_text}\nroot:x:0:", group_name, fields=3, ids=1)):
            hint = "name one in its /etc/group, or a number"
            raise SdockerError(f"--user: the image has no group {group_name[:80]}", hint)
        group_name = entry[2]
    return Account(account.uid, int(group_name or account.gid), account.name, account.home)


def in_sandbox(wanted: str, images_user: str, caller: Identity) -> str:
    """Returns the USER[:GROUP] to look up in the image, or "" if the command is to be the caller, as on the node."""
    user, colon, group = wanted.partition(":")
    if not user:
        user = images_user or "0"
        return f"{user.partition(':')[0]}{colon}{group}" if group else user
    # Files get one of the caller's other groups only from a command that is the caller.
    on_node = {str(gid) for gid in caller.groups if gid != caller.gid} | {name for _, name in caller.group_names}
    return "" if user == caller.name or (user == str(caller.uid) and group in on_node) else wanted


def _field(text: str) -> str:
    return re.sub(r"[:\n]", "_", text)


def _merge(own: list[str], image: str) -> str:
    names = {line.partition(":")[0] for line in own}
    kept = [line for line in image.split("\n") if line and line.partition(":")[0] not in names]
    return "".join(f"{line}\n" for line in own + kept)


def passwd(image: str, user: Identity) -> str:
    # The caller's own shell may be missing from the image; root's is there if any is.
    root = re.search(r"^root:.*:(/[^:\n]*sh)$", image, re.MULTILINE)
    name = _field(user.name)
    shell = root[1] if root else "/bin/sh"
    return _merge([f"{name}:x:{user.uid}:{user.gid}:{name}:{_field(user.home)}:{shell}"], image)


def group(image: str, user: Identity) -> str:
    return _merge([f"{_field(name)}:x:{gid}:{_field(user.name)}" for gid, name in user.group_names], image)
