"""Root inside, which on the node is the caller."""

import pytest
from lab import overrides

pytestmark = pytest.mark.usefixtures("own_images")

PACKAGE = r"""
mkdir -p package/{DEBIAN,usr/bin}
printf 'Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: lab\nDescription: hello\n' > package/DEBIAN/control
printf '#!/bin/sh -e\necho greeter:x:99:99::/:/bin/sh >> /etc/passwd\nchown 99:99 /usr/bin/hello\n' \
    > package/DEBIAN/postinst
printf '#!/bin/sh\necho hello from $(id -un)\n' > package/usr/bin/hello
chmod 755 package/DEBIAN/postinst package/usr/bin/hello
dpkg-deb --root-owner-group --build package hello.deb > /dev/null
"""


def test_apt_installs_a_package(anyone):
    anyone.out(PACKAGE)
    script = "id -u; echo $HOME; touch /root/f made; apt-get install --yes ./hello.deb >&2; hello; id -un greeter"
    first = anyone.run(f"srun sdocker run -u 0 lab/debian sh -ec '{script}'")
    assert first.stdout.split("\n") == ["0", "/root", "hello from root", "greeter", ""], first.stderr
    assert (anyone.files / "made").stat().st_uid == anyone.uid
    assert ("writable copy" in first.stderr) == (anyone.mode == "direct")
    again = anyone.run("srun sdocker run -u root:root lab/debian ls /usr/bin/hello")
    assert again.returncode == 2 and "copy" not in again.stderr


def test_root_inside_can_do_no_more_than_the_caller(user, docker):
    attempts = [
        "cat /node/etc/shadow",
        "touch /node/etc/made-by-a-container",
        "ls /node/home/user2",
        "mknod /tmp/disk b 8 0",
        "timeout 1 nc -l -p 700; test $? = 143",
        "mount -o remount,rw /ro",
        "chown 0 mine; test $(stat -c %u /node/etc) = 0",
    ]
    script = "\n".join(f"if ({attempt}) > /dev/null 2>&1; then echo yes; else echo no; fi" for attempt in attempts)
    script += "\nrm -f /node/etc/made-by-a-container"
    mounts = "-v /etc:/node/etc -v /home:/node/home -v $PWD:/w -w /w -v $PWD:/ro:ro --network host"
    for who in (user, docker):
        who.write("try", script)
        who.write("mine", "")
    assert user.out(f"srun sdocker run -u 0 {mounts} lab/busybox sh try").split() == ["no"] * 7
    assert (user.files / "mine").stat().st_uid == user.uid
    powers = "--cap-add SYS_ADMIN --security-opt apparmor=unconfined"
    assert docker.out(f"docker run --rm {powers} {mounts} lab/busybox sh try").split() == ["yes"] * 7


def test_root_inside_keeps_groups_devices_and_cgroups(user):
    script = """
    srun --container-image=lab/debian --container-remap-root --container-mount-home \\
        --container-mounts=/home/project sh -ec 'id -un; touch /home/project/$$; rm /home/project/$$
        ls -d /root/test-* | wc -l; nvidia-smi -L | wc -l; grep -c step_0 /proc/self/cgroup; mkdir /new'
    srun --container-image=lab/debian --container-writable sh -ec 'id -un; mkdir /new; touch /usr/bin/new'
    srun --container-image=lab/debian --container-readonly touch /usr/bin/new 2>&1 | grep -c Read-only || true
    meet='touch rank$SLURM_PROCID; until [ -e rank0 -a -e rank1 ]; do sleep 0.1; done'
    srun -n2 sdocker run -u 0 lab/debian sh -c "$meet; readlink /proc/self/ns/user" | sort -u | wc -l
    sdocker run -d -u 0 --name r lab/debian sleep 600 > id; sdocker exec r id -u; sdocker exec -u user1 r id -u
    sdocker run -d --name plain lab/debian sleep 600 > id
    sdocker exec -u 0 plain id 2>&1 | grep -c 'not started as' || true
    """
    name, homes, gpus, cgroups, *rest = user.job(script.replace("srun --c", "srun -n1 --c"), "-n2 --gres=gpu:1")
    assert (name, gpus, rest) == ("root", "1", ["user1", "1", "1", "0", "2001", "1"]) and int(homes) and int(cgroups)


def test_direct_modes_copy_has_no_setuid_or_device_files(direct, docker):
    with overrides.image("test/armed", "cp /bin/busybox /armed; chmod 6755 /armed; mknod -m 666 /zero c 1 5"):
        show = "test/armed sh -c 'stat -c %a /armed; ls /zero'"
        assert docker.out(f"docker run --rm {show}").split() == ["6755", "/zero"]
        assert direct.run(f"srun sdocker run -u 0 {show}").stdout == "755\n"


def test_ids_come_from_the_range_or_the_pool_or_are_one(users):
    script = "sh -ec 'mkdir -m 700 made; touch made/f; chown -R 999:999 made; setpriv --reuid 7 id -u'"
    with overrides.policy("[ranges]\npool_start = 1000000\npool_first_uid = 2004\npool_users = 10"):
        for name, inside, owner in (("user1", "7", 100998), ("user3", "7", 1000998), ("user2", "7", 2002)):
            user = users(name)
            assert user.out(f"srun sdocker run -u 0 lab/debian {script}") == inside
            assert (user.files / "made").stat().st_uid == owner
            if name == "user2":
                user.refused("sdocker unshare true", "no range")
            else:
                assert user.run("rm -r made").returncode and user.out("sdocker unshare rm -r made; ls") == ""


def test_root_inside_has_mounts_hosts_and_a_hostname_of_its_own(user, other):
    script = "mkdir /m; mount -t tmpfs none /m; echo 10.77.0.9 added >> /etc/hosts; hostname own; hostname"
    options = "--container-image=lab/busybox --container-remap-root"
    for who in (user, other):
        assert who.out(f"srun {options} --container-unshare=uts sh -ec '{script}'") == "own"
        assert "not permitted" in who.run(f"srun {options} sh -ec '{script}'").stderr
    assert user.out("hostname; grep -c added /etc/hosts || true").split() == ["node1", "0"]


def test_only_a_range_lets_root_inside_leave_a_group(user, other):
    assert user.out("srun sdocker run -u 0 lab/busybox cat /proc/self/setgroups") == "allow"
    assert other.out("srun sdocker run -u 0 lab/busybox cat /proc/self/setgroups") == "deny"


@pytest.mark.parametrize(("mpi", "flavour"), [("pmix", "openmpi"), ("pmi2", "mpich")])
def test_mpi_as_root(user, mpi, flavour):
    user.program("world.c", f"mpicc.{flavour}", "app")
    options = f"--container-image=lab/{flavour} --container-remap-root --container-mounts=. --container-workdir=$PWD"
    assert user.out(f"srun -n2 --mpi={mpi} {options} ./app") == user.out(f"srun -n2 --mpi={mpi} ./app")
