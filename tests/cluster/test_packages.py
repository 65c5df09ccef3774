"""The .deb and the .rpm, in place of the lab's own installation on node2, and the wheel in a user's home."""

import contextlib
import re
import shutil

import pytest
from lab import build, driving, host, nodes, overrides
from lab.settings import STATE

pytestmark = pytest.mark.slow
BUILD = "PIP_NO_INDEX=1 PIP_FIND_LINKS='/lab/wheels /lab/pinned' /opt/sdocker/bin/python /lab/source/scripts/package"
INSIDE = "ON=-wnode2 srun --gres=gpu:1 --container-image=lab/debian"
TASK = f"{INSIDE} sh -c 'echo up; read x; nvidia-smi -L'"
HIDDEN = ("cc", "gcc", "squashfuse_ll", "mksquashfs", "unsquashfs", "tar2sqfs", "skopeo", "slirp4netns", "zstd")
HELLO = r"""
mkdir -p package/{DEBIAN,usr/bin}
printf 'Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: lab\nDescription: hello\n' > package/DEBIAN/control
printf '#!/bin/sh\necho hello from $(id -un)\n' > package/usr/bin/hello
chmod 755 package/usr/bin/hello
dpkg-deb --root-owner-group --build package hello.deb
"""


# Stands for a package of RHEL's in the database of rpm.
STUB = r"""
stub() {
    printf '%s\n' Name:$1 Version:$2 Release:1 Summary:stub License:MIT Provides:/bin/sh %description %files > spec
    rpmbuild --quiet -bb --define "_topdir $PWD/rpm" spec && rpm --dbpath $PWD/db --install --justdb rpm/RPMS/*/$1-$2-*
}
"""
IMPORT_ALL = """
import importlib, pkgutil, slurm_docker, docker, h11, pynvml, tomli, yaml
for module in pkgutil.walk_packages(slurm_docker.__path__, "slurm_docker."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
print(yaml.safe_load("a: 1"), tomli.loads("a = 1"))
"""


@pytest.fixture(scope="module")
def packages():
    """The nodes' directory with `old` and `new` in it."""
    shutil.copytree(build.pinned_wheels(), STATE / "share/pinned", dirs_exist_ok=True)
    script = f"cd /lab; {BUILD} --output packages/old && {BUILD} --only deb --suffix +1 --output packages/new"
    nodes.admin("node2", "sh", "-c", script)
    yield "/lab/packages"
    shutil.rmtree(STATE / "share/packages")


@contextlib.contextmanager
def restoring(root, purge):
    try:
        yield
    finally:
        driving.cancel_jobs()
        root.out(f"{purge}; /opt/sdocker/bin/sdocker admin install", "node2")
        driving.service("restart", "sdockerd", "slurmd", node="node2")


def restart_from_the_package(root):
    """The nodes have no systemd, which the package's scripts would ask."""
    assert root.out("readlink -f $(command -v sdocker)", "node2") == "/usr/lib/sdocker/bin/sdocker"
    driving.service("restart", "sdockerd", node="node2")
    assert "/usr/lib/sdocker/bin/python" in root.out("ps -o args= $(lab-service pid sdockerd)", "node2")


def finish(task):
    task.type("\n")
    assert task.expect("GPU-") and task.finish() == 0


def test_the_packages_are_installed_upgraded_and_removed_under_running_jobs(packages, user, root):
    root.out(f"ln -s {packages}/* .")
    (before := user.start(TASK)).expect("up")
    with restoring(root, "dpkg --purge sdocker; rpm --erase sdocker; rm -rf /etc/sdocker"):
        root.out("dpkg --force-confnew --install old/*.deb; echo '# the site' >> /etc/sdocker/config.toml", "node2")
        restart_from_the_package(root)
        (during := user.start(TASK)).expect("up")
        finish(before)
        root.out("dpkg --install new/*.deb && grep 'the site' /etc/sdocker/config.toml && sdocker doctor", "node2")
        restart_from_the_package(root)
        assert user.out(f"{INSIDE} echo upgraded") == "upgraded"
        rotated = root.out("logrotate -f /etc/logrotate.d/sdocker; ls /var/log/sdocker", "node2")
        assert "audit.log.1" in rotated and "\\-\\-gpus" in root.out(
            "dpkg-deb -x new/*.deb x; zcat x/usr/share/man/man1/*"
        )
        root.out("dpkg --remove sdocker; ! ls -d /usr/lib/sdocker && ! ls /usr/local/lib/sdocker/*.so", "node2")
        # slurm.conf names the hooks, which a purge removes.
        hooks = "cp -a /etc/sdocker hooks; dpkg --purge sdocker 2>&1; cp -aT hooks /etc/sdocker"
        assert "jobs still use" in root.out(f"{hooks}; ls /var/cache/sdocker/jobs/*", "node2")
        finish(during)
        assert user.out("ON=-wnode2 srun echo plain") == "plain"

        # As on RHEL 9, python3 is too old.
        with overrides.replaced("/usr/bin/python3", "#!/bin/sh\nexit 1\n", "node2", 0o755):
            root.out("rpm --install --nodeps old/*.rpm", "node2")
            restart_from_the_package(root)
            assert user.out(f"{INSIDE} echo rpm") == "rpm"
        root.out("rpm --erase sdocker; ! ls -d /usr/lib/sdocker && test -x /etc/sdocker/prolog", "node2")


@pytest.mark.parametrize("python", ["python3.11 3.11.9", "python3.12 3.12.5"])
def test_the_rpm_needs_one_of_rhel_9s_newer_pythons_and_nothing_of_epel(packages, root, python):
    trial = f"rpm --dbpath $PWD/db --install --test {packages}/old/*.rpm"
    root.out(f"{STUB}stub python3 3.9.18 && stub findutils 4.8.0")
    assert "python3 >= 3.10 or " in root.run(trial).stderr
    root.out(f"{STUB}stub {python} && {trial}")
    assert "squashfs-tools-ng" in root.out(f"rpm --query --recommends --package {packages}/old/*.rpm")


def test_the_deb_brings_no_service_of_podmans(packages):
    """apt plans an installation on an empty system, from this machine's lists."""
    host.run("apt-get", "update")
    plan = ["apt-get", "--simulate", "-o", "Dir::State::status=/dev/null", "--install-recommends", "install"]
    plan += [*(STATE / "share/packages/old").glob("*.deb")]
    planned = host.run(*plan)
    assert "Inst squashfuse " in planned and not re.search("Inst (netavark|containernetworking-plugins) ", planned)
    assert "Inst netavark " in host.run(*plan, "skopeo")


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_the_bundle_fits_each_python(packages, tmp_path, version):
    host.run("dpkg-deb", "--extract", *(STATE / "share/packages/old").glob("*.deb"), tmp_path)
    modules = tmp_path / "usr/lib/sdocker/modules"
    python = build.python(version)
    env = {"PYTHONPATH": str(modules)}
    assert host.run(python, "-S", "-c", IMPORT_ALL, env=env, cwd="/") == "{'a': 1} {'a': 1}\n"
    # This fails if the bundle lacks what one of its packages needs under this Python.
    host.run(python, "-m", "pip", "install", "--dry-run", "--no-index", "slurm-docker", env=env, cwd="/")


def test_a_wheel_that_differs_from_its_pin_is_refused(packages, root):
    root.out("cp /lab/pinned/* /lab/wheels/setuptools-* .; echo >> h11-*")
    done = root.run(f"{BUILD.replace('/lab/wheels /lab/pinned', root.directory)} --only deb")
    assert done.returncode and "DO NOT MATCH THE HASHES" in done.stderr, done.stderr


def users_environment():
    """A conda environment, and the wheels that its pip would fetch. The nodes reach no network."""
    environment = build.users_environment() / "env"
    download = [environment / "bin/python", "-m", "pip", "download", "--only-binary=:all:", *build._requirements()]
    return environment, build.cached("users-wheels", download, lambda path: host.run(*download, "--dest", path))


def give_wheel(alone, root):
    root.out(f"""set -e; cp -r /lab/source .; cd source
        PIP_NO_INDEX=1 PIP_FIND_LINKS=/lab/wheels /opt/sdocker/bin/python -m pip wheel --no-deps --wheel-dir dist .
        cp dist/*.whl {alone.directory}; docker save lab/debian > {alone.directory}/debian.tar""")
    host.run("chown", "--recursive", f"{alone.uid}:{alone.uid}", alone.files)


def test_a_user_with_no_admin_installs_the_wheel_and_needs_nothing_of_the_nodes(alone, root):
    environment, wheels = users_environment()
    host.run("cp", "--archive", environment, alone.files / "sdocker")
    host.run("cp", "--archive", wheels, alone.files / "wheels")
    give_wheel(alone, root)
    alone.out(HELLO)
    alone.setup += "\nexport SDOCKER_STORE=$PWD/new-store; PATH=$PWD/links:$PATH"
    with contextlib.ExitStack() as stack:
        for name in HIDDEN:
            stack.enter_context(overrides.replaced(f"/usr/bin/{name}", None))
        stack.enter_context(overrides.replaced("/usr/local/bin/sdocker", None))
        alone.out("sdocker/bin/python -m pip install --no-index --find-links wheels slurm_docker-*.whl")
        alone.out("mkdir links; ln -s $PWD/sdocker/bin/sdocker links; sdocker load -i debian.tar")
        done = alone.run("PYTHONHOME=/nowhere srun --gres=gpu:1 sdocker run lab/debian nvidia-smi -L")
        assert done.stdout.count("GPU-") == 1 and "unpacking" not in done.stderr, done.stderr
        script = "apt-get install --yes ./hello.deb >&2; hello"
        assert alone.out(f"srun sdocker/bin/sdocker run -u 0 lab/debian sh -ec '{script}'") == "hello from root"
        assert alone.job("sdocker run -d --name d lab/debian sleep 99 >&2; srun sdocker exec d echo up") == ["up"]
        assert alone.out("srun sdocker run --network bridge lab/debian ls /sys/class/net").split() != ["lo"]
        assert f"mounted with {alone.directory}/sdocker/bin/" in alone.out("srun --gres=gpu:1 sdocker doctor")


def test_the_wheel_runs_on_glibc_2_28_with_python_3_10(alone, root):
    host.run("cp", "--archive", build.oldest_environment() / "env", alone.files / "old")
    host.run("cp", "--archive", build.pinned_wheels(), alone.files / "wheels")
    give_wheel(alone, root)
    glibc = f"{alone.directory}/old/x86_64-conda-linux-gnu/sysroot/lib64"
    loader = f"--set-interpreter {glibc}/ld-linux-x86-64.so.2 --force-rpath --set-rpath {glibc}:$PWD/old/lib"
    alone.out(f"patchelf {loader} old/bin/python3.10")
    assert alone.out("old/bin/python -c 'import os; print(os.confstr(\"CS_GNU_LIBC_VERSION\"))'") == "glibc 2.28"
    alone.out("old/bin/python -m pip install --no-index --find-links wheels slurm_docker-*-manylinux_2_28_*.whl")
    script = """
    export PATH=$PWD/old/bin:$PATH SDOCKER_STORE=$PWD/new-store
    sdocker load -i debian.tar >&2
    sdocker run -d --name service lab/debian sleep 600 >&2
    sdocker exec service id -un
    sdocker run -u 0 lab/debian id -un
    grep -o '/.*/libc[-.].*' /proc/$(pgrep --oldest --exact sdocker-worker)/maps | xargs -n1 basename | uniq
    """
    assert alone.job(script) == ["user2", "root", "libc-2.28.so"]
    # The C programs need no libc at all, unlike the node's `true`.
    root.out(f"cp {alone.directory}/old/bin/sdocker $(find {alone.directory}/old -name sdocker-shim) /bin/true .")
    assert "sdocker: error: " in root.run("chroot . /sdocker").stderr
    assert "is a part of sdocker" in root.run("chroot . /sdocker-shim").stderr
    assert root.run("chroot . /true").returncode == 127
