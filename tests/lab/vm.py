"""Runs the lab inside QEMU, where it has cgroup v2 and systemd whatever this machine has."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from . import build, host
from .settings import CACHE, CHECKOUT, SUITE, LabError, say

SYSTEM = ["linux-image-amd64", "systemd-sysv", "dbus", "kmod", "python3", "squashfs-tools-ng"]
FOR_NODES = ["python3-venv", "mmdebstrap", "git"]
# tests/nfs start no nodes. They make the machine itself a site.
FOR_NFS = [
    *("nfs-kernel-server", "python3-pytest", "python3-tomli", "apparmor", "procps"),
    *("slurmd", "slurmctld", "slurm-client", "munge", "libslurm-dev", "gcc", "libc6-dev"),
    *("squashfuse", "squashfs-tools", "slirp4netns", "zstd", "uidmap"),
]
# The tests that cgroup v2 and systemd could change, as pytest's -k takes them. All of them would take many hours.
CORE = (
    "test_limits or four_jobs or gpus_per_task or no_gpu_allocated or test_exit_status or signals_arrive_exactly or "
    "scancel_ends or later_step or (test_parity.py and site) or detached or an_exec or found_after or healthy_node "
    "or proves_isolation or epilog_removes or docker_is_down or missed_epilog or parity_with_plain or files_last "
    "or labs_options or serves_all_ranks or slurms_sigterm or ids_come_from or images_files_are or test_autofs"
)
LEFT_OUT = shutil.ignore_patterns(".*", "build", "dist", "__pycache__")
# AppArmor's unit would spend minutes on compiling the profiles of other programs.
KERNEL_OPTIONS = (
    "root=/dev/vda rw quiet loglevel=0 panic=-1 mitigations=off systemd.getty_auto=no systemd.mask=apparmor.service"
)
UNIT = """
[Unit]
After=multi-user.target
[Service]
ExecStartPre=/bin/sh -c 'mkdir /checkout; tar -xf /dev/vdb -C /checkout'
ExecStart=/bin/sh -c 'sh /checkout/.command; echo $? > /dev/vdc; sync; poweroff -f 2> /dev/null'
StandardOutput=file:/dev/ttyS0
TasksMax=infinity
"""
# Builds a disk from the root, with the cached things mounted in it.
MAKE_DISK = """
disk=$1 root=$2 unit=$3; shift 3
mkdir "$disk.stage"; mount -t tmpfs stage "$disk.stage"; cd "$disk.stage"; mkdir upper work root
mount -t overlay overlay -o "lowerdir=$root,upperdir=upper,workdir=work" root
echo "$unit" > root/etc/systemd/system/lab.service
ln -s ../lab.service root/etc/systemd/system/multi-user.target.wants/
touch root/etc/sdocker-lab-vm
for path; do
    target=root/var/cache/sdocker-lab/cache/${path##*/}
    if [ -d "$path" ]; then mkdir -p "$target"; else install -D /dev/null "$target"; fi
    mount --bind "$path" "$target"
done
mkfs.ext4 -q -d root "$disk" 40G
"""


def _disk(root, parts):
    def make(path):
        try:
            host.run("unshare", "--mount", "sh", "-ec", MAKE_DISK, "sh", path, root, UNIT, *parts)
        finally:
            os.rmdir(f"{path}.stage")

    return build.cached("disk", (root, parts, UNIT, MAKE_DISK), make)


def _with_nodes(arguments):
    """Returns the machine's root, its disk, and the words after `env` that it is to run."""
    if arguments == ["test"]:
        arguments = ["test", "--verbosity=1", "tests/cluster", "-k", CORE]
    build.everything()
    root = build.debian("vm", SYSTEM + FOR_NODES, "--format=directory")
    wheels = build.wheels("test")
    disk = _disk(root, [build.node_root(), build.wheels(), wheels, *map(build.image, build.SMALL_IMAGES)])
    offline = ["PIP_NO_INDEX=1", f"PIP_FIND_LINKS=/var/cache/sdocker-lab/cache/{wheels.name}"]
    return root, disk, [*offline, "/checkout/scripts/lab", *arguments]


def _as_site(arguments):
    root = build.debian("site", SYSTEM + FOR_NFS, "--format=directory")
    disk = _disk(root, [build.image("lab/busybox")])
    return root, disk, ["python3", "-m", "pytest", "--color=no", "/checkout/tests/nfs", *arguments[1:]]


def run(arguments):
    """`scripts/lab ARGUMENTS` in a fresh machine. Returns its status."""
    if platform.machine() != "x86_64":
        raise LabError("the virtual machine is for x86-64 only")
    if arguments[:1] not in (["demo"], ["test"], ["nfs"]):
        raise LabError("vm takes `demo`, `nfs`, `test` for the core tests, or `test` and pytest's arguments")
    host.check({"qemu-system-x86_64": "qemu-system-x86", "mkfs.ext4": "e2fsprogs"})
    is_site = arguments[0] == "nfs"
    root, disk, words = _as_site(arguments) if is_site else _with_nodes(arguments)
    passed = {name: value for name, value in os.environ.items() if name.startswith("SDOCKER_LAB_")}
    passed |= {"SDOCKER_LAB_SUITE": SUITE, "SDOCKER_LAB_DIR": "/var/cache/sdocker-lab", "PYTHONUNBUFFERED": "1"}
    passed.setdefault("SDOCKER_LAB_PATIENCE", "600")
    command = shlex.join(["env", *(f"{name}={value}" for name, value in passed.items()), *words])
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        shutil.copytree(CHECKOUT, f"{scratch}/checkout", ignore=LEFT_OUT)
        if is_site:
            host.run(build.tools(), CHECKOUT / "scripts/package", "--only=deb", f"--output={scratch}/checkout/dist")
        Path(scratch, "checkout/.command").write_text(f"stty -onlcr < /dev/ttyS0; {command}")
        host.run("tar", "-cf", f"{scratch}/checkout.tar", "-C", f"{scratch}/checkout", ".")
        (status := Path(scratch, "status")).write_bytes(bytes(4096))
        say("starting the virtual machine; it is emulated, and so about 20 times slower")
        subprocess.run(
            [
                *("qemu-system-x86_64", "-accel", "tcg,thread=multi", "-cpu", "max", "-m", "6G"),
                *(
                    "-smp",
                    str(min(os.cpu_count(), 8)),
                    "-nodefaults",
                    "-display",
                    "none",
                    "-serial",
                    "stdio",
                    "-no-reboot",
                ),
                *("-kernel", next(root.glob("boot/vmlinuz-*")), "-initrd", next(root.glob("boot/initrd.img-*"))),
                *("-append", KERNEL_OPTIONS),
                *("-drive", f"file={disk},format=raw,if=virtio,snapshot=on"),
                *("-drive", f"file={scratch}/checkout.tar,format=raw,if=virtio"),
                *("-drive", f"file={status},format=raw,if=virtio"),
            ],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"TMPDIR": scratch},
        )
        answer = status.read_bytes().partition(b"\n")[0]
    if not answer.isdigit():
        raise LabError("the virtual machine ended before its command did")
    return int(answer)
