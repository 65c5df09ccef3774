"""`sdocker admin install` and `uninstall`. The lab itself was set up with `install`."""

from lab import cleanup, driving, nodes, overrides

FILES = {
    "etc/sdocker/config.toml",
    "etc/sdocker/epilog",
    "etc/sdocker/prolog",
    "etc/slurm/plugstack.conf",
    "etc/slurm/plugstack.conf.d/sdocker.conf",
    "etc/systemd/system/sdockerd.service",
    "usr/local/bin/sdocker",
    "usr/local/lib/sdocker/installed.json",
    "usr/local/lib/sdocker/spank_sdocker.so",
}


def files(user):
    return set(user.out("find stage ! -type d -printf '%P\\n' 2>/dev/null; true").split())


def test_install_and_uninstall_below_a_root(user):
    assert "would write" in user.out("sdocker admin install --root stage --dry-run") and not files(user)
    report = user.out("sdocker admin install --root stage")
    assert files(user) == FILES and "Prolog=/etc/sdocker/prolog" in report and "Epilog=/etc/sdocker/epilog" in report
    assert "ExecStart=/opt/sdocker/bin/sdockerd" in user.read("stage/etc/systemd/system/sdockerd.service")
    assert "wrote" not in user.out("sdocker admin install --root stage")
    assert "would remove" in user.out("sdocker admin uninstall --root stage --dry-run") and files(user) == FILES
    user.out("sdocker admin uninstall --root stage")
    assert not files(user)


def test_the_sites_files_are_never_touched(user):
    own = {"sdocker/config.toml": "# ours", "slurm/plugstack.conf": "required x.so", "slurm/slurm.conf": "Prolog=/ours"}
    user.out("mkdir -p stage/etc/{slurm,sdocker}")
    for name, text in own.items():
        user.write(f"stage/etc/{name}", text)
    report = user.out("sdocker admin install --root stage --option-prefix docker")
    assert "include /etc/slurm/plugstack.conf.d/*.conf" in report and "call sdocker's from yours" in report
    user.out("echo '# edited' >> stage/etc/sdocker/prolog; sdocker admin install --root stage")
    assert "prefix=docker" in user.read("stage/etc/slurm/plugstack.conf.d/sdocker.conf")
    user.out("sdocker admin uninstall --root stage")
    assert files(user) == {"etc/sdocker/prolog", *(f"etc/{name}" for name in own)}
    assert {name: user.read(f"stage/etc/{name}") for name in own} == own


def test_uninstall_keeps_hooks_that_slurm_still_runs(user):
    user.out(
        "sdocker admin install --root stage --no-plugin; mkdir stage/etc/slurm; "
        "echo Epilog=/etc/sdocker/epilog > stage/etc/slurm/slurm.conf"
    )
    assert "remove that" in user.out("sdocker admin uninstall --root stage") and "etc/sdocker/epilog" in files(user)
    user.out("rm stage/etc/slurm/slurm.conf; sdocker admin uninstall --root stage")
    assert not files(user)


def test_install_refusals(user, root):
    user.refused("sdocker admin install", "needs root")
    user.refused("CC=false sdocker admin install --root stage", "libslurm-dev")
    assert not files(user)
    user.write("sdockerd", "")
    root.refused(f"sdocker admin install --bin-dir {user.directory}", "not root's alone")
    root.refused("sdocker admin install --slurm-conf-dir /etc/slrum", "/etc/slrum")
    assert not nodes.path("node1", "/etc/slrum").exists()


def test_an_install_needs_no_docker(root):
    with overrides.policy('[docker]\nsocket = "/nowhere"'):
        assert "old release" not in root.out("sdocker admin install")


def test_an_upgrade_waits_for_the_old_releases_containers_and_removes_their_remains(root):
    """The names are those that release 0.2 gave."""
    used, idle = "sdocker-0-111111111111", "sdocker-0-222222222222"
    hold, direct = "sdocker-hold-333333333333", "sdocker-direct-7-444444444444"
    record = f"/var/lib/sdocker/containers/sdocker-7-web-{used[-12:]}"
    private = "sdocker.invalid/2001/tag/docker.io/library/mine:v1"
    root.out(f"""set -e
        for name in {used} {idle} {hold} {direct}; do docker run -d --net=none --name $name lab/busybox sleep 99; done
        docker tag lab/busybox sdocker.invalid/hold:abc; docker tag lab/busybox {private}
        install -D /dev/null {record}; install -D /dev/null /var/lib/docker/sdocker/containers/7-1/upper/f""")
    try:
        root.refused("sdocker admin install", used, "drain the node")
        assert "drain the node" in root.run("sh /lab/source/packaging/check").stderr
        with overrides.policy('[docker]\nsocket = "/nowhere"'):
            root.refused("sdocker admin install", "may still run")
        assert len(cleanup.containers()) == 4
        assert "removed " in root.out(f"docker kill {used}; sh /lab/source/packaging/check && sdocker admin install")
        assert cleanup.containers() == [direct]
        assert root.out("docker images --format={{.Repository}}:{{.Tag}} | grep -E 'hold|mine'") == private
        assert "sdocker/socket" not in root.out("ss --unix --listening")
        root.out("test ! -e /var/lib/sdocker && test ! -e /var/lib/docker/sdocker")
    finally:
        root.run(f"docker rm -f {used} {idle} {hold} {direct}; docker rmi {private}; rm -rf /var/lib/sdocker")
        driving.service("start", "sdockerd")
