"""setuptools commands, named in setup.cfg: compile the C programs, and ship what `admin install` needs."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from setuptools import Command
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist
from setuptools.errors import CompileError

SHIM = Path("slurm_docker/launcher")
SHIPPED = ("spank", "conf")
PROGRAMS = ("sdocker", "sdocker-spank")
COMPILER = shlex.split(os.environ.get("CC", "cc"))
# The C programs need no libc, but common/syscalls.py calls the node's. This is the oldest that the tests run it on.
PLATFORM = "manylinux_2_28"


def _compile(program: Path, *arguments: str | Path) -> None:
    """Static, because the shim runs in images that have another libc or none, and a wheel then fits any host's."""
    command = [
        *COMPILER,
        *("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra", "-static", "-s"),
        *shlex.split(os.environ.get("CFLAGS", "")),
    ]
    program.parent.mkdir(parents=True, exist_ok=True)
    try:
        subprocess.run([*command, "-o", program, *arguments], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompileError(
            f"can't compile {program.name} ({error}). It needs a C compiler and a static libc: "
            "gcc and libc6-dev on Debian or Ubuntu, gcc and glibc-static on RHEL"
        ) from None


class BuildPy(build_py):
    def run(self) -> None:
        super().run()
        package = Path("." if self.editable_mode else self.build_lib, "slurm_docker")
        for name in SHIPPED:
            shutil.copytree(name, package / "data" / name, dirs_exist_ok=True)
        _compile(package / "data/sdocker-shim", *sorted(SHIM.glob("*.c")))


class BuildScripts(Command):
    """Compiles what setup.cfg lists as `scripts`, where setuptools would copy it."""

    build_dir: str | None

    def initialize_options(self) -> None:
        self.build_dir = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_scripts", "build_dir"))

    def get_source_files(self) -> list[str]:
        return [*(self.distribution.scripts or ())]

    def run(self) -> None:
        for name in PROGRAMS:
            _compile(Path(self.build_dir or "", name), f'-DPROGRAM="{name}"', *self.get_source_files())


class PlatformWheel(bdist_wheel):
    """The C programs tie a wheel to the compiler's processor, but to no Python version."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.root_is_pure = False

    def get_tag(self) -> tuple[str, str, str]:
        target = subprocess.run([*COMPILER, "-dumpmachine"], capture_output=True, text=True, check=True).stdout
        processor = target.partition("-")[0].replace("powerpc", "ppc")
        return "py3", "none", f"{PLATFORM}_{processor}"


class Sdist(sdist):
    def make_release_tree(self, base_dir: str | os.PathLike[str], files: list[str]) -> None:
        sources = [*SHIM.glob("*.[ch]"), *(path for name in SHIPPED for path in Path(name).iterdir())]
        super().make_release_tree(base_dir, [*files, "scripts/build_hooks.py", *map(str, sources)])
