"""What sdocker adds to an image's files: the caller's account, a home, the mounts, and the driver.

It runs as the user, with the container's root for its own. So whatever an image's links and files say, they can make
it do only what the container's command could.
"""

import contextlib
import functools
import glob
import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from typing import IO

from ..common.errors import SdockerError
from ..common.forks import doing
from ..common.frozen import dataclass
from ..common.units import is_within
from ..plan import accounts, libraries, singularity
from ..plan.command import DEFAULT_PATH
from ..plan.model import APPTAINER_LIBRARIES, GENERATED, IN_PLACE_PROGRAMS, INSIDE, NETWORK_FILES, Plan, is_in_place
from ..plan.mounts import home_inside
from ..wire.driver import Attachment, DriverSetup
from ..wire.operations import Trace
from ..wire.values import Account, Image, Mount
from .targets import Targets, attach, digest, is_reserved, tree_of

MAX_FILE = 1024 * 1024
# launcher/users.c stands in for these.
STEPPING_DOWN = ("gosu", "su-exec", "setpriv")
HINT = "check the mounts' targets; one inside another mount must exist or be yours to create"


@dataclass(frozen=True)
class ImageFacts:
    # Only the settings that enroot or Apptainer keeps in its files.
    image: Image
    account: Account | None


def _regular(path: str) -> IO[bytes]:
    """An image can have a link to a device, or a FIFO, under any name."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise FileNotFoundError
    return open(path, "rb")


def _content(path: str) -> bytes:
    with contextlib.suppress(OSError), _regular(path) as file:
        return file.read(MAX_FILE)
    return b""


def _text(path: str) -> str:
    return os.fsdecode(_content(path).replace(b"\0", b""))


def _notes(path: str) -> Iterator[bytes]:
    with contextlib.suppress(OSError), _regular(path) as file:
        yield from libraries.notes(file)


def read_facts(user: str) -> ImageFacts:
    with doing("read its files", "is the file whole? Copy or make it again"):
        os.listdir("/")
    image = singularity.or_enroots(_text, os.listdir(singularity.ENV) if os.path.isdir(singularity.ENV) else [])
    return ImageFacts(image, accounts.find(user, _text("/etc/passwd"), _text("/etc/group")) if user else None)


@functools.lru_cache(maxsize=4)
def _loaders_cache(added: tuple[str, ...], images_cache: bytes) -> bytes:
    """A large image's has thousands of entries, and is the same for each of its containers."""
    return libraries.cache(added, libraries.parse_cache(images_cache), os.uname().machine)


def _aside(path: str) -> str:
    """Returns where a library or a program goes in a directory that is changed in place, and "" for another file."""
    directory, name = os.path.split(path)
    if re.search(r"\.so(\.[0-9.]+)?$", name):
        return f"{APPTAINER_LIBRARIES}/{name}"
    return f"{IN_PLACE_PROGRAMS}/{name}" if directory.endswith("/bin") else ""


class Files:
    """Changes to an image's files. The job's engine fits the driver with this too."""

    def __init__(self, targets: Targets) -> None:
        self.targets = targets

    def _write(self, path: str, content: bytes, lines: Sequence[str] = ()) -> None:
        """Writes among the container's changes, which other containers may be reading. `lines` are ours in it."""
        before = _content(path)
        if before != content:
            is_plain = os.path.isfile(path) and not os.path.islink(path)
            original = before.hex() if is_plain and len(before) < MAX_FILE else None
            path = self.targets.beside(path)
            with open(partial := f"{path}.{os.urandom(6).hex()}", "xb") as file:
                file.write(content)
            if is_plain:
                os.chmod(partial, stat.S_IMODE(os.stat(path).st_mode))
            os.rename(partial, path)
            self.targets.note(path, Trace(digest(content), original, tuple(lines)))

    def _link(self, path: str, text: str) -> None:
        if not os.path.islink(path) or os.readlink(path) != text:
            path = self.targets.beside(path)
            os.symlink(text, partial := f"{path}.{os.urandom(6).hex()}")
            os.rename(partial, path)
            self.targets.note(path, Trace(digest(os.fsencode(text))))

    def cover(self, path: str, text: str | None = None) -> None:
        """With a file that is no part of the container's changes. Without a text, that file is there already."""
        source = f"{GENERATED}/{os.path.basename(path)}"
        with doing(f"provide {path} in the container", "rebuild the image with a plain file there"):
            if text is not None:
                with open(source, "xb") as file:
                    file.write(os.fsencode(text))
            if os.path.lexists(path) and (is_reserved(os.path.realpath(path)) or not os.path.isfile(path)):
                os.unlink(self.targets.beside(path))
            self.targets.bind(source, self.targets.create(path, as_file=True))

    def _loader(self, driver: DriverSetup, image: str) -> tuple[set[str], tuple[str, ...]]:
        """Returns the paths of the driver's libraries that the image's newer ones replace, and warnings."""
        images_cache = _content("/etc/ld.so.cache")
        newer = []
        if driver.version and driver.forward_compatible:
            found = sorted(glob.glob(f"{libraries.COMPATIBILITY}/*.so*")[:100])
            newer = libraries.compatibility(found, driver.version, _notes)
        replaced = libraries.replaced_by(newer, driver.libraries)
        added = [*newer, *(path for path in driver.libraries if path not in replaced)]
        self._write("/etc/ld.so.cache", _loaders_cache(tuple(added), images_cache))
        self._write("/etc/ld.so.conf.d/00-sdocker.conf", os.fsencode(libraries.search_path(added)))
        if not driver.graphics:
            return replaced, ()
        return replaced, libraries.graphics_warnings(libraries.parse_cache(images_cache), image)

    def driver(self, driver: DriverSetup, image: str) -> tuple[str, ...]:
        """Returns warnings."""
        with doing("fit the driver into the image", "is the node's disk full? Does the image have a link in its way?"):
            replaced, warnings = self._loader(driver, image) if driver.libraries else (set(), ())
            for each in (each for each in driver.attachments if each.mount.target not in replaced):
                self.targets.attach(each.mount.target, self.targets.create(each.mount.target, each.is_file))
            for path, text in driver.links:
                if path not in replaced and not is_reserved(path):
                    self._link(path, text)
        for path, text in driver.files.items():
            self.cover(path, text)
        return warnings


class Fitting(Files):
    def __init__(self, plan: Plan, targets: Targets) -> None:
        super().__init__(targets)
        self.plan = plan
        self.user = plan.identity
        self.is_callers = plan.account is None
        self.passwd = _text("/etc/passwd")
        self.group = _text("/etc/group")
        # The container's own directory that shows at HOME, if that is no mount.
        self.home = ""

    def _write(self, path: str, content: bytes, lines: Sequence[str] = ()) -> None:
        if not is_in_place(self.plan.image):
            super()._write(path, content, lines)
        elif content != _content(path):
            # The user's directory is to get only the command's own changes.
            self.cover(path, os.fsdecode(content))

    def system(self, trees: dict[str, int]) -> None:
        for path, tree in trees.items():
            with doing(f"mount {path} in the container", "rebuild the image with a directory there"):
                if os.path.islink(path) or os.path.isfile(path):
                    os.unlink(path)
                with contextlib.suppress(FileExistsError):
                    os.mkdir(path)
                    self.targets.note(path, Trace())
                attach(tree, path)
        for path in NETWORK_FILES:
            # Programs ask the kernel for the host's name, so a user's directory need not gain a file for it.
            if path != "/etc/hostname" or os.path.isfile(path) or not is_in_place(self.plan.image):
                self.cover(path)

    def _driver_aside(self, driver: DriverSetup) -> tuple[str, ...]:
        """Mounts libraries and programs in a tmpfs, and other files only where the directory has a place for them."""
        attach(
            tree_of(Attachment(Mount("tmpfs", APPTAINER_LIBRARIES, mode=0o755))),
            self.targets.create(APPTAINER_LIBRARIES),
        )
        left_out = []
        for each in driver.attachments:
            target = each.mount.target
            if each.is_file and (path := _aside(target)):
                self.targets.attach(target, self.targets.create(path, as_file=True))
            elif os.path.exists(target):
                self.targets.attach(target, self.targets.create(target))
            elif each.mount.kind == "bind":
                left_out.append(target)
        for target, text in driver.links:
            if (path := _aside(target)) and not os.path.lexists(path):
                os.symlink(os.path.basename(text), self.targets.beside(path))
        for path in filter(os.path.isfile, driver.files):
            self.cover(path, driver.files[path])
        warning = f"with --writable, these are not mounted unless you create them in the image: {', '.join(left_out)}"
        return (warning,) if left_out else ()

    def driver(self, driver: DriverSetup, image: str) -> tuple[str, ...]:
        if not is_in_place(self.plan.image) or not driver.attachments:
            return super().driver(driver, image)
        # At their usual paths, links would replace the user's files, and mount points would stay as empty libraries.
        with doing(f"mount the driver in {APPTAINER_LIBRARIES}", "make that a directory of the image"):
            return self._driver_aside(driver)

    def _add_caller(self, path: str, before: str, after: str) -> None:
        with doing(f"provide {path} in the container", "rebuild the image with a plain file there"):
            self._write(path, os.fsencode(after), sorted({*after.split("\n")} - {*before.split("\n"), ""}))

    def _on_path(self, name: str) -> str:
        directories = f"{self.plan.image.env.get('PATH', '')}:{DEFAULT_PATH}".split(":")
        paths = (os.path.join("/", directory, name) for directory in directories if directory)
        return next((os.path.realpath(path) for path in paths if os.path.isfile(path)), "")

    def _stand_in(self, name: str) -> None:
        """Has the shim run in place of a program that changes users, which root can't do with only one id."""
        path = self._on_path(name)
        # Any other name is that of a program with many uses, such as busybox.
        if os.path.basename(path) != name or is_reserved(path):
            return
        with doing(f"stand in for {path}"):
            os.mknod(original := f"{GENERATED}/{name}")
            self.targets.bind(path, original)
            # Debian's base has setpriv, and dpkg can't upgrade a file under a mount. So if we can, we go before it.
            scripts = (_content(self._on_path(word)) for word in self.plan.image.entrypoint[:4])
            is_named = any(b"/setpriv" in text for text in (*scripts, *map(os.fsencode, self.plan.image.entrypoint)))
            if name == "setpriv" and not is_named:
                path = self.targets.create(f"/usr/local/bin/{name}", as_file=True)
            self.targets.bind(f"{INSIDE}/shim", path)

    def users(self) -> None:
        """Root inside needs no entry for the caller."""
        if self.is_callers:
            self._add_caller("/etc/passwd", self.passwd, accounts.passwd(self.passwd, self.user))
            self._add_caller("/etc/group", self.group, accounts.group(self.group, self.user))
        elif self.plan.root and not self.plan.has_range:
            if os.path.isdir(os.path.dirname(accounts.APT_FILE)):
                self._write(accounts.APT_FILE, accounts.APT_SETTING)
            for name in STEPPING_DOWN:
                self._stand_in(name)

    def _home_of_images_user(self) -> str:
        """What is to show at the caller's HOME, or "" if that stays a directory of its own."""
        home = self.plan.image.env.get("HOME", "")
        with contextlib.suppress(SdockerError):
            home = home or accounts.find(self.plan.image.user or "0", self.passwd, self.group).home
        home, own = os.path.realpath(home or "/"), self.user.home
        is_apart = home == home_inside("", home) and not is_within(home, own) and not is_within(own, home)
        # What the image itself has at that path must not be hidden.
        is_unused = not (os.path.isdir(own) and os.listdir(own))
        return home if self.is_callers and is_apart and is_unused and os.path.isdir(home) else ""

    def _mount(self, attachment: Attachment) -> None:
        mount = attachment.mount
        if mount.kind == "directory":
            # The shim reports a directory that it can't enter.
            with contextlib.suppress(OSError):
                self.targets.create(mount.target)
            return
        with doing(f"mount at {mount.target} in the container", HINT):
            shown = self._home_of_images_user() if (mount.kind, mount.target) == ("scratch", self.user.home) else ""
            target = self.targets.create(mount.target, attachment.is_file)
            if mount.kind == "scratch":
                # A mount of its own stays writable under --read-only.
                if self.is_callers:
                    self.targets.open_up(shown or target)
                if mount.target == self.user.home:
                    self.home = shown or target
                self.targets.bind(shown or target, target)
            else:
                self.targets.attach(mount.target, target)

    def _hide(self, directory: str, mount: Mount) -> None:
        """Covers a directory of the node's that lies below a bind's source, as a keeper's does below /tmp."""
        if mount.kind != "bind" or mount.image_path or not directory.startswith(f"{mount.source.rstrip('/')}/"):
            return
        path = os.path.join(mount.target, os.path.relpath(directory, mount.source))
        if os.path.isdir(path) and not os.path.islink(path):
            with doing(f"hide {directory} from the container"):
                attach(tree_of(Attachment(Mount("tmpfs", path, mode=0o700))), path)

    def mounts(self, attachments: Sequence[Attachment], hidden: Collection[str]) -> None:
        """Attaches the mounts. The node's `hidden` directories show only in a mount that names them."""
        # HOME comes last, so that it shows what is mounted in the home of the image's user too.
        has_own_home = any((each.mount.kind, each.mount.target) == ("scratch", self.user.home) for each in attachments)
        for each in sorted(attachments, key=lambda each: has_own_home and is_within(each.mount.target, self.user.home)):
            self._mount(each)
            for directory in hidden:
                self._hide(directory, each.mount)
