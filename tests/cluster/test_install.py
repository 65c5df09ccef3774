"""`sdocker admin install` and `uninstall`. The lab itself was set up with `install`."""

from lab import nodes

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
