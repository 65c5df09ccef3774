"""The README's demo, and installing outside the checkout."""

import subprocess
import sys
import sysconfig

from lab import host, versions
from lab.settings import CHECKOUT, OPTIONS


def test_demo_shows_the_leak_and_the_fix():
    text = host.run(CHECKOUT / "scripts/lab", "demo")
    newcomer, _, comparison = text.partition("serve no Docker API.")
    refused, gpu, root, api = (line.strip() for line in newcomer.splitlines() if line.startswith("    "))
    assert "permission denied" in refused and "GPU-1111" in gpu
    assert (root, api) == ("newcomer is root", "hello from docker-py")
    lines = comparison.splitlines()
    left, right = (
        "\n".join(line[part] for line in lines if line.startswith("  ")) for part in (slice(42), slice(42, None))
    )
    assert len(text.splitlines()) < 30 and max(map(len, text.splitlines())) <= 80
    assert left.count("1111 2222 3333 4444") == 2 and "unnoticed" in left and "still runs" in left
    assert right.count("GPU 1111\n") == right.count("GPU 2222\n") == 1 and "Out Of Memory" in right and "gone" in right


def test_exec_passes_stdio_and_status():
    command = [CHECKOUT / "scripts/lab", "exec", "--node", "node2", "--user", "user2", "--"]
    done = subprocess.run([*command, "sh", "-c", "cat; hostname; pwd >&2; exit 9"], input=b"in\n", capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (9, b"in\nnode2\n", b"/home/user2\n")


def test_installs_from_a_git_url_and_from_a_wheel(tmp_path):
    repository = tmp_path / "repository"
    repository.mkdir()
    host.run("cp", "-r", *(path for path in CHECKOUT.iterdir() if not path.name.startswith(".")), repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--message=test"]):
        host.run(*git, *command)
    pip = [sys.executable, "-m", "pip"]
    host.run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, f"git+file://{repository}")
    (wheel,) = tmp_path.glob("*-py3-none-manylinux_2_28_*.whl")
    host.run(*pip, "install", "--no-deps", "--target", tmp_path / "site", wheel)
    env = {"PYTHONPATH": str(tmp_path / "site")}
    assert "--gpus" in host.run(tmp_path / "site/bin/sdocker", "run", "--help", cwd="/", env=env)
    shim = subprocess.run([tmp_path / "site/slurm_docker/data/sdocker-shim"], capture_output=True, text=True)
    assert shim.returncode == 125 and "part of sdocker" in shim.stderr
    # As at a site whose modules bring the libraries.
    host.run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    host.run(*pip, "--python", tmp_path / "venv/bin/python", "install", "--no-deps", wheel)
    env = {"PYTHONPATH": sysconfig.get_path("purelib")}
    assert "--gpus" in host.run(tmp_path / "venv/bin/sdocker", "run", "--help", cwd="/", env=env)


def test_docker_runs_as_the_labs_options_say(root):
    assert root.out("docker info --format '{{.CgroupDriver}}'") == ("systemd" if OPTIONS["systemd"] else "cgroupfs")
    if OPTIONS["systemd"]:
        assert root.out("systemctl is-active docker slurmd sdockerd").split() == ["active"] * 3
    if OPTIONS["containerd"]:
        assert versions.has_containerd_store()
