import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from slurm_docker import launcher
from slurm_docker.admin import install, layout
from slurm_docker.common.errors import SdockerError
from slurm_docker.wire import config

STACK = "/etc/slurm/plugstack.conf"


class Node:
    """A directory that stands for a node's root."""

    def __init__(self, root):
        self.root = root

    def __getitem__(self, path):
        return self.root / path.lstrip("/")

    def __setitem__(self, path, text):
        self[path].parent.mkdir(parents=True, exist_ok=True)
        self[path].write_text(text)

    def files(self):
        return [path for path in self.root.rglob("*") if not path.is_dir()]

    def install(self, programs="/opt/sdocker/bin", plugin=False, prefix=None, dry_run=False):
        target = install.Target(str(self.root), "/etc/slurm", dry_run)
        return "\n".join(install.install(target, programs, plugin, None, prefix))

    def uninstall(self, dry_run=False):
        return "\n".join(install.uninstall(install.Target(str(self.root), "/etc/slurm", dry_run)))


@pytest.fixture
def node(tmp_path, monkeypatch):
    # Only a build copies conf/ into the package.
    monkeypatch.setattr(launcher, "DATA", str(Path(__file__).parents[2]))
    monkeypatch.setattr(install, "_build_plugin", lambda *_: b"plugin")
    return Node(tmp_path)


def test_uninstall_removes_all_that_install_wrote(node):
    assert f"wrote       {node[layout.UNIT]}" in node.install()
    assert "/opt/sdocker/bin/sdockerd" in node[layout.UNIT].read_text()
    assert os.readlink(node[layout.COMMAND]) == "/opt/sdocker/bin/sdocker"
    assert all(os.access(node[hook], os.X_OK) for hook in layout.HOOKS.values())
    node.uninstall()
    assert node.files() == [] and not node[layout.LIBRARY].exists()
    with pytest.raises(SdockerError, match="nothing was installed"):
        node.uninstall()


def test_the_shim_alone_gets_a_profile_where_apparmor_restricts_user_namespaces(node):
    node[layout.APPARMOR_SWITCH] = "0\n"
    assert "apparmor" not in node.install() and not node[layout.PROFILE].exists()
    node[layout.APPARMOR_SWITCH] = "1\n"
    assert f"apparmor_parser -r {layout.PROFILE}" in node.install()
    assert (
        f'"{os.path.realpath(launcher.PROGRAM)}" flags=(unconfined) {{ userns, }}' in node[layout.PROFILE].read_text()
    )
    node.uninstall()
    assert not node[layout.PROFILE].exists()


def test_an_image_of_ubuntu_gets_the_profile_under_any_kernel(node):
    node[layout.APPARMOR_SETTING] = "# kernel.apparmor_restrict_unprivileged_userns = 1\n"
    assert "apparmor" not in node.install()
    node[layout.APPARMOR_SETTING] = "# Comment\nkernel.apparmor_restrict_unprivileged_userns = 1\n"
    assert f"wrote       {node[layout.PROFILE]}" in node.install()


def test_the_first_releases_manifest_is_read(node):
    node[layout.MANIFEST] = (Path(__file__).parent / "fixtures/v1/installed.json").read_text()
    node[config.PATH] = (Path(__file__).parent / "fixtures/v1/config.toml").read_text()
    assert f"wrote       {node[config.PATH]}" in node.install()


def test_a_second_install_changes_nothing(node):
    node.install()
    report = node.install()
    assert "unchanged " in report and "wrote " not in report


def test_programs_on_the_path_need_no_link(node):
    node.install("/usr/bin")
    assert not node[layout.COMMAND].is_symlink()


def test_a_dry_run_touches_nothing(node):
    assert "would write " in node.install(dry_run=True) and node.files() == []
    node.install()
    before = node.files()
    assert "would remove " in node.uninstall(dry_run=True) and node.files() == before


def test_an_upgrade_replaces_our_files_and_keeps_the_sites(node):
    node.install()
    node[config.PATH] = "# the site's"
    assert f"{node[config.PATH]} (the site's own)" in node.install("/opt/new")
    assert os.readlink(node[layout.COMMAND]) == "/opt/new/sdocker"
    node.uninstall()
    assert node.files() == [node[config.PATH]] and node[config.PATH].read_text() == "# the site's"


def test_a_hook_stays_while_slurm_names_it(node):
    prolog = layout.HOOKS["Prolog"]
    node.install()
    node["/etc/slurm/slurm.conf"] = f"Prolog={prolog}"
    assert f"slurm.conf has Prolog={prolog}" in node.uninstall() and node[prolog].exists()
    node["/etc/slurm/slurm.conf"].unlink()
    node.uninstall()
    assert node.files() == []


def test_the_report_names_what_slurm_conf_lacks(node):
    node["/etc/slurm/slurm.conf"] = "Prolog=/site/prolog"
    report = node.install()
    assert "Epilog=/etc/sdocker/epilog\nIt has its own Prolog." in report and "needs Contain" in report
    node["/etc/slurm/slurm.conf"] = "Prolog=/etc/sdocker/prolog\nEpilog=/etc/sdocker/epilog\nPrologFlags=Contain"
    assert "slurm.conf" not in node.install()


@pytest.mark.parametrize("options", [{"programs": "bin"}, {"programs": "/my bin"}, {"prefix": ""}, {"prefix": "-x"}])
def test_bad_options_are_refused_before_anything_is_written(node, options):
    with pytest.raises(SdockerError):
        node.install(**options)
    assert node.files() == []


def test_an_upgrade_keeps_the_option_prefix(node):
    node.install(plugin=True, prefix="docker")
    node.install("/opt/new", plugin=True)
    assert node[f"{STACK}.d/sdocker.conf"].read_text().endswith("program=/opt/new/sdocker-spank prefix=docker\n")


def test_the_sites_plugstack_is_left_to_the_admin(node):
    node[STACK] = "required other.so"
    assert f"Add to {STACK}:" in node.install(plugin=True) and node[STACK].read_text() == "required other.so"
    node[STACK] = f"required {layout.PLUGIN}"
    assert f"{STACK} names it" in node.uninstall() and node[layout.PLUGIN].exists()


def test_our_plugstack_stays_if_it_includes_other_plugins(node):
    node.install(plugin=True)
    node[f"{STACK}.d/other.conf"] = "required other.so"
    node.uninstall()
    assert sorted(node.files()) == [node[STACK], node[f"{STACK}.d/other.conf"]]


@pytest.mark.parametrize("stack", ["/site/stack", "/site/more/extra"])
def test_the_plugin_stays_while_slurms_chosen_plugstack_names_it(node, stack):
    node["/etc/slurm/slurm.conf"] = "PlugStackConfig=/site/stack"
    node["/site/stack"] = "include more/*\ninclude stack"
    node.install(plugin=True)
    node[stack] = f"required {layout.PLUGIN}"
    assert f"{stack} names it" in node.uninstall() and node[layout.PLUGIN].exists()
    node[stack] = ""
    node.uninstall()
    assert not node[layout.LIBRARY].exists() and not node["/site/plugstack.conf.d"].exists()


def test_our_plugstack_under_another_name_stays_if_it_includes_pyxis(node):
    node["/etc/slurm/slurm.conf"] = "PlugStackConfig=/site/stack"
    node["/site/plugstack.conf.d/pyxis.conf"] = "required spank_pyxis.so"
    node.install(plugin=True)
    assert "prefix=docker" in node["/site/plugstack.conf.d/sdocker.conf"].read_text()
    node.uninstall()
    assert node["/site/stack"].exists()
    node["/site/stack"].unlink()
    node["/site/plugstack.conf.d/pyxis.conf"].unlink()
    node.install(plugin=True)
    node.uninstall()
    assert os.listdir(node["/site"]) == []


def test_slurms_own_directory_for_plugins_stays(node):
    node[STACK] = f"include {STACK}.d/*.conf"
    node.install(plugin=True)
    node.uninstall()
    assert os.listdir(node[f"{STACK}.d"]) == []


def test_a_python_that_was_built_for_old_systems_is_completed():
    script = """if True:
        import os, signal
        for module, name in ((os, "memfd_create"), (os, "pidfd_open"), (signal, "pidfd_send_signal")):
            vars(module).pop(name, None)
        import slurm_docker
        fd = os.memfd_create("name")
        assert "memfd:name" in os.readlink(f"/proc/self/fd/{fd}") and not os.get_inheritable(fd)
        signal.pidfd_send_signal(os.pidfd_open(os.getpid()), signal.SIGTERM)
    """
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).returncode == -signal.SIGTERM
