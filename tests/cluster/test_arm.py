"""The packages for aarch64, from a cross compiler. They run under QEMU, which is never registered with the kernel."""

import os
import re
import shutil
import struct
import subprocess

import pytest
from lab import build, host, overrides
from lab.driving import PATIENCE, PROGRAMS
from lab.settings import CHECKOUT, IN_VM

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(IN_VM or os.uname().machine != "x86_64", reason="it needs Debian's tools for x86-64"),
]
COMPILER = "aarch64-linux-gnu-gcc"
TOOLS = {
    COMPILER: "gcc-aarch64-linux-gnu",
    "/usr/aarch64-linux-gnu/lib/libc.a": "libc6-dev-arm64-cross",
    "qemu-aarch64": "qemu-user",
    "qemu-system-aarch64": "qemu-system-arm",
    "rpmbuild": "rpm",
    "cpio": "cpio",
}
SYSTEM = ["linux-image-cloud-arm64", "busybox-static", "python3", "squashfuse", "squashfs-tools"]
FILTER = '[privileges]\nfilter = "docker"'
# From this one on, a call has the same number on all processors.
FIRST_COMMON = 424


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    host.check(TOOLS)
    directory = tmp_path_factory.mktemp("arm")
    env = os.environ | {"CC": COMPILER, "CFLAGS": "-Werror"}
    host.run(build.tools(), CHECKOUT / "scripts/package", "--output", directory, env=env)
    return directory


@pytest.fixture(scope="module")
def tree(packages):
    host.run("dpkg-deb", "--extract", *packages.glob("*.deb"), packages / "tree")
    return packages / "tree"


def test_the_packages_have_static_programs_for_arm_and_its_large_pages(packages, tree):
    assert host.run("dpkg-deb", "--field", *packages.glob("*.deb"), "Architecture").strip() == "arm64"
    assert host.run("rpm", "--query", "--queryformat=%{ARCH}", "--package", *packages.glob("*.rpm")) == "aarch64"
    assert "py3-none-manylinux_2_28_aarch64" in next(tree.rglob("slurm_docker-*/WHEEL")).read_text()
    files = [path for path in tree.rglob("*") if path.is_file() and not path.is_symlink()]
    programs = [path for path in files if path.read_bytes().startswith(b"\x7fELF")]
    assert {"sdocker", "sdocker-spank", "sdocker-shim"} <= {path.name for path in programs}
    for path in programs:
        assert struct.unpack_from("<H", path.read_bytes(), 18) == (183,)
        segments = host.run("aarch64-linux-gnu-readelf", "--wide", "--segments", path)
        assert "INTERP" not in segments and set(re.findall(r"LOAD .* (0x\w+)\n", segments)) == {"0x10000"}


def test_the_shims_parsers(packages, tmp_path):
    sources = CHECKOUT / "slurm_docker/launcher"
    flags = "-D_GNU_SOURCE -O1 -Wall -Werror -static -fsanitize=undefined -fsanitize-undefined-trap-on-error".split()
    files = [PROGRAMS / "fuzz.c", sources / "spec.c", sources / "wire.c"]
    host.run(COMPILER, *flags, f"-I{sources}", *files, "-o", tmp_path / "fuzz")
    rounds, *accepted = map(int, host.run("qemu-aarch64", tmp_path / "fuzz").split())
    assert all(rounds / 20 < count < rounds * 0.9 for count in accepted)


def make_root(root, system, tree):
    """Nothing of ARM's can run here, so this does what the packages' scripts would."""
    host.run("cp", "--archive", "--link", system, root)
    host.run("cp", "--archive", f"{tree}/.", root)
    (root / "lib").symlink_to("usr/lib")
    (root / "modules").mkdir()
    for module in (*root.rglob("overlay.ko*"), *root.rglob("fuse.ko*")):
        shutil.copy(module, root / "modules")
    for unused in ("boot", "usr/lib/modules", "usr/share", "var"):
        shutil.rmtree(root / unused)
    top = root / "usr/lib/sdocker"
    python = (root / "usr/bin/python3").readlink().name
    (top / "bin/python").symlink_to(f"/usr/bin/{python}")
    (top / "lib" / python).mkdir(parents=True)
    (top / "lib" / python / "site-packages").symlink_to("../../modules")
    compiled = [top / "modules", root / "usr/lib" / python]
    host.run(build.python(python.removeprefix("python")), "-m", "compileall", "-q", *compiled)
    (root / "etc/sdocker/config.toml").write_text(FILTER)
    host.run(COMPILER, "-O2", "-static", PROGRAMS / "calls.c", "-o", root / "calls")
    shutil.copy(PROGRAMS / "arm_machine.sh", root / "init")


@pytest.fixture(scope="module")
def said(tree):
    """What containers have printed on an emulated machine with Debian's kernel for ARM."""
    system = build.debian("arm", SYSTEM, "--format=directory", "--variant=extract", "--architectures=arm64")
    root = tree.parent / "root"
    make_root(root, system, tree)
    host.run("sh", "-c", "find . | cpio --quiet --create --format=newc > ../initrd", cwd=root)
    machine = "qemu-system-aarch64 -M virt -cpu neoverse-n1 -m 2G -nodefaults -display none -serial stdio -no-reboot"
    boot = ["-kernel", next(system.glob("boot/vmlinuz-*")), "-initrd", root.parent / "initrd"]
    output = host.run(*machine.split(), *boot, "-append", "quiet panic=-1", timeout=PATIENCE * 20)
    print(output)
    return {name: text.split() for name, text in re.findall(r"(?m)^@(\w+) (.*)", output)}


def test_containers_run_on_an_arm_kernel(said):
    assert said["processor"] == ["aarch64"] and len(said["servers"]) == 1
    assert (said["user"], said["status"], said["root"]) == (["1000"], ["7"], ["0"])


def call_names(compiler):
    macros = subprocess.check_output(
        [compiler, "-E", "-dM", "-include", "sys/syscall.h", "-xc", "/dev/null"], text=True
    )
    values = dict(re.findall(r"#define (__NR\w+) (\w+)\n", macros))
    numbers = {name: values.get(value, value) for name, value in values.items() if name.startswith("__NR_")}
    return {int(number): name for name, number in numbers.items() if int(number) < FIRST_COMMON}


def by_name(words, names):
    pairs = zip(words[::2], map(int, words[1::2]), strict=True)
    return {names.get(number, number) if kind == "call" else (kind, number) for kind, number in pairs}


def test_the_filter_allows_the_same_calls_as_on_x86(said, user):
    arms = call_names(COMPILER)
    ours = call_names("cc")
    user.program("calls.c")
    with overrides.policy(FILTER):
        on_x86 = by_name(user.out("srun sdocker run lab/debian ./calls").split(), ours)
    on_arm = by_name(said["calls"], arms)
    assert on_arm == on_x86 - (set(ours.values()) - set(arms.values()))
    assert "__NR_openat" in on_arm and "__NR_mount" not in on_arm
