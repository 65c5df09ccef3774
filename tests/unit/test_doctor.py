"""The doctor's lines for settings of the kernel, which the lab may not change."""

import os
import shlex

import pytest

from slurm_docker import launcher
from slurm_docker.admin import layout, user_checks
from slurm_docker.rootfs import namespaces


@pytest.fixture
def refusing(monkeypatch):
    """Returns the finding on a node that refuses a user namespace, and has these files."""

    def make_own(_):
        raise namespaces.refused("no")

    def finding(files):
        monkeypatch.setattr(user_checks.cgroups, "read", lambda path: files.get(path, ""))
        return user_checks.user_namespaces()

    monkeypatch.setattr(namespaces, "make_own", make_own)
    return finding


@pytest.mark.parametrize("name", user_checks.SYSCTLS)
def test_a_sysctl_that_is_off_is_named(refusing, name):
    found = refusing({f"/proc/sys/{name.replace('.', '/')}": "0"})
    assert found.status == "fail" and found.fix.startswith(f"echo {name}=")


def test_apparmors_limit_gets_a_profile_for_this_installations_shim(refusing):
    assert "apparmor" not in refusing({layout.APPARMOR_SWITCH: "0"}).fix
    words = shlex.split(refusing({layout.APPARMOR_SWITCH: "1"}).fix)
    assert launcher.PROGRAM in words[1] and "{ userns, }" in words[1] and words[-3:-1] == ["apparmor_parser", "-r"]


def test_a_profile_that_is_written_but_not_loaded_is_named(refusing, monkeypatch, tmp_path):
    files = {layout.APPARMOR_SWITCH: "1", layout.PROFILE: os.path.realpath(launcher.PROGRAM)}
    monkeypatch.setattr(layout, "LOADED_PROFILE", f"{tmp_path}/*")
    assert refusing(files).fix == f"apparmor_parser -r {layout.PROFILE}"
    (tmp_path / "loaded").touch()
    assert "apparmor" not in refusing(files).fix
