"""What the lab builds once and caches: the nodes' root, the images, the Python packages."""

import configparser
import fcntl
import hashlib
import shutil
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

from .host import run
from .settings import CACHE, CHECKOUT, IN_VM, SUITE, say

NODE_PACKAGES = [
    "slurmd",
    "slurmctld",
    "slurmdbd",
    "slurm-client",
    "libslurm-dev",
    "munge",
    "mariadb-server",
    "docker.io",
    "docker-registry",
    "tini",
    "iproute2",
    "procps",
    "busybox-static",
    "ca-certificates",
    "gcc",
    "libc6-dev",
    "python3",
    "python3-venv",
    "fuse3",
    "python3-fusepy",
    "numactl",
    "squashfs-tools",
    "squashfuse",
    "uidmap",
    "rootlesskit",
    "slirp4netns",
    "skopeo",
    "squashfs-tools-ng",
    "zstd",
    "cwltool",
    "xvfb",
    "xauth",
    "mesa-utils",
    "mesa-vulkan-drivers",
    "vulkan-tools",
    "libegl1",
    "patchelf",
    "autofs",
    "rpm",
    "logrotate",
    "systemd",
    "dbus",
    "openmpi-bin",
    "libopenmpi-dev",
    "mpich",
    "libmpich-dev",
]
# Debian 12's docker.io has the client in it, and its cwltool needs setuptools without depending on it.
NODE_PACKAGES += ["python3-setuptools"] if SUITE == "bookworm" else ["docker-cli", "docker-compose", "docker-buildx"]

PATH = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
DEBIAN = [PATH, 'CMD ["bash"]', "ENV NVIDIA_VISIBLE_DEVICES=all"]
# Image name: Debian packages beyond the minimum, and Dockerfile instructions.
IMAGES = {
    "lab/busybox": (None, [PATH, 'CMD ["sh"]']),
    "lab/debian": ([], DEBIAN),
    "lab/openmpi": (["openmpi-bin"], DEBIAN),
    "lab/mpich": (["mpich"], DEBIAN),
}
# Importing the others would take the virtual machine ten minutes.
SMALL_IMAGES = ("lab/busybox", "lab/debian")
if IN_VM:
    IMAGES = {name: IMAGES[name] for name in SMALL_IMAGES}
SLIM = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "man", "locale", "info")]
# The plugin's package depends on NVIDIA's driver, which the lab simulates.
NVML_PLUGIN = (
    'chroot "$1" sh -ec \'cd /tmp; apt-get download slurm-wlm-nvml-plugin;'
    " dpkg-deb --extract slurm-wlm-nvml-plugin*.deb plugin; cp -a plugin/usr/lib /usr; rm -r plugin *.deb'"
)
NO_IDENTITY = 'rm -f "$1"/etc/resolv.conf "$1"/etc/hostname'


def cached(name, recipe, make):
    """The path that `make(path)` fills, made again only when `recipe` changes."""
    path = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    if path.exists():
        return path
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            say(f"building {name} (once)")
            partial = CACHE / f"{name}.partial"
            run("rm", "-rf", "--one-file-system", partial)
            make(partial)
            partial.rename(path)
    return path


def debian(name, packages, *options):
    argv = ["mmdebstrap", "--variant=apt", *SLIM, *options, f"--customize-hook={NO_IDENTITY}"]
    argv += [f"--include={','.join(packages)}"] if packages else []
    # Its own namespaces keep a failed build's mounts and stray daemons off the host.
    private = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return cached(name, (SUITE, argv), lambda path: run(*private, *argv, SUITE, path))


def node_root():
    options = ["--format=directory", "--components=main,contrib", f"--customize-hook={NVML_PLUGIN}"]
    return debian("node", NODE_PACKAGES, *options)


def _busybox(path):
    busybox = node_root() / "usr/bin/busybox"
    if not busybox.exists():
        busybox = node_root() / "bin/busybox"
    root = path.with_suffix(".root")
    shutil.rmtree(root, ignore_errors=True)
    for directory in ("bin", "etc", "root", "home", "tmp", "var"):
        (root / directory).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    shutil.copy(busybox, root / "bin")
    for applet in set(run(busybox, "--list").split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")
    (root / "etc/passwd").write_text("root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/home:/bin/false\n")
    (root / "etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")
    with tarfile.open(path, "w") as archive:
        archive.add(root, ".")
    shutil.rmtree(root)


def image(name):
    packages, _ = IMAGES[name]
    if packages is None:
        return cached("busybox", SUITE, _busybox)
    return debian(name.removeprefix("lab/"), packages, "--format=tar")


def servers():
    """An archive for the tests of ordinary images, which is not on the nodes unless they ask."""
    return debian("servers", ["postgresql", "redis-server", "nginx", "gosu", "curl"], "--format=tar")


def ssh_server():
    """An archive for the recipe of a development environment."""
    return debian("ssh", ["openssh-server"], "--format=tar")


def science():
    """An archive for the recipes' tests."""
    return debian("science", ["python3-torch", "python3-numpy", "python-is-python3", "jupyterlab"], "--format=tar")


def large_image():
    """For the benchmark: an archive of over 1 GB, with tens of thousands of files."""
    packages = ["python3-scipy", "python3-pandas", "python3-matplotlib", "python3-sympy", "g++", "gfortran"]
    return debian("large", [*packages, "libboost-dev"], "--format=tar")


def _requirements(*extras):
    setup = configparser.ConfigParser()
    setup.read(CHECKOUT / "setup.cfg")
    lists = [setup["options"]["install_requires"], *(setup["options.extras_require"][name] for name in extras)]
    return [line for text in lists for line in text.splitlines() if line]


def tools():
    """The python of a host environment with pip, the product's dependencies and the test tools."""
    wanted = _requirements("test")

    def make(path):
        run(sys.executable, "-m", "venv", path)
        run(path / "bin/python", "-m", "pip", "install", *wanted)

    return cached("tools", (sys.version, wanted), make) / "bin/python"


def wheels(*extras):
    """Wheels for the nodes or the virtual machine, which reach no network."""
    wanted = [*_requirements(*extras), "setuptools>=70.1"]
    version = (node_root() / "usr/bin/python3").readlink().name.removeprefix("python")
    download = ["-m", "pip", "download", "--only-binary=:all:", f"--python-version={version}"]
    return cached("wheels", (version, wanted), lambda path: run(tools(), *download, "--dest", path, *wanted))


def docker_clients():
    """A directory for PYTHONPATH on the nodes, with workflow engines and programs that talk to Docker's socket."""
    wanted = ["miniwdl", "testcontainers", "redis", "snakemake"]
    version = (node_root() / "usr/bin/python3").readlink().name.removeprefix("python")
    install = ["-m", "pip", "install", "--only-binary=:all:", f"--python-version={version}"]

    def make(path):
        # One of Snakemake's needs is published only as source.
        run(tools(), "-m", "pip", "wheel", "--wheel-dir", path / "wheels", "connection_pool")
        run(tools(), *install, "--find-links", path / "wheels", "--target", path, *wanted)

    return cached("clients", (version, wanted), make)


def cwltool():
    """Another such directory."""
    version = (node_root() / "usr/bin/python3").readlink().name.removeprefix("python")
    install = ["-m", "pip", "install", "--only-binary=:all:", f"--python-version={version}"]
    return cached("cwltool", version, lambda path: run(tools(), *install, "--target", path, "cwltool"))


def _conda(name, *packages):
    """A directory whose `env` is an environment with these packages of conda-forge's."""

    def make(path):
        places = ["--root-prefix", CACHE / "conda", "--prefix", path / "env"]
        run("micromamba", "create", "--yes", *places, "-c", "conda-forge", *packages)

    return cached(name, packages, make)


def apptainer():
    """For the benchmark, and as the oracle of the tests of its files and commands."""
    return _conda("apptainer", "apptainer")


def measuring_tools():
    return _conda("measuring", "bubblewrap", "strace")


def users_environment():
    """What the README tells a user with no admin to make."""
    return _conda("environment", "python", "pip", "squashfuse", "squashfs-tools", "skopeo", "slirp4netns")


def oldest_environment():
    """The same with the oldest Python, and with RHEL 8's glibc in a directory of its own."""
    programs = ("pip", "squashfuse", "squashfs-tools")
    return _conda("oldest", "python=3.10", "sysroot_linux-64=2.28", *programs)


def python(version):
    return _conda(f"python{version}", f"python={version}") / "env/bin/python"


def pinned_wheels():
    """Those that the packages bundle."""
    pins = CHECKOUT / "packaging/requirements.txt"
    download = ["-m", "pip", "download", "--no-deps", "--python-version=3.10", "--platform=manylinux2014_x86_64"]
    return cached("pinned", pins.read_text(), lambda path: run(tools(), *download, "--dest", path, "-r", pins))


def everything():
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(node_root), *(pool.submit(image, name) for name in reversed(IMAGES)), pool.submit(wheels)]
        for job in jobs:
            job.result()
