"""Changes to a node that last for a `with` block."""

import contextlib
import os

from . import nodes
from .cleanup import containers
from .driving import cancel_jobs, service, until
from .settings import NODES


@contextlib.contextmanager
def replaced(path, content, node="node1", mode=0o644):
    """A node's file with other content for a while, or with None, absent."""
    file = nodes.path(node, path)
    kept = file.with_name(f".{file.name}.kept")
    existed = os.path.lexists(file)
    if existed:
        file.rename(kept)
    try:
        if content is not None:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(content)
            file.chmod(mode)
        yield
    finally:
        file.unlink(missing_ok=True)
        if existed:
            kept.rename(file)


def policy(text):
    return replaced("/etc/sdocker/config.toml", text)


@contextlib.contextmanager
def reconfigured(path, edit, daemon="slurmd"):
    """node1 with a daemon restarted on an edited file."""
    file = nodes.path("node1", path)
    try:
        with replaced(path, edit(file.read_text() if file.exists() else "")):
            service("restart", daemon)
            yield
            cancel_jobs()
    finally:
        service("restart", daemon)


@contextlib.contextmanager
def image(name, script="", changes=(), base="lab/busybox", node="node1"):
    """An image made by running `script` as root in another."""
    built = nodes.admin(
        node, "docker", "run", "--detach", "--network=none", base, "sh", "-ec", script or "true"
    ).strip()
    assert nodes.admin(node, "docker", "wait", built).strip() == "0"
    nodes.admin(
        node, "docker", "commit", '--change=CMD ["sh"]', *(f"--change={change}" for change in changes), built, name
    )
    nodes.admin(node, "docker", "rm", built)
    try:
        yield name
    finally:
        until(lambda: not containers(node), "the containers to go")
        nodes.admin(node, "docker", "rmi", "--force", name)


@contextlib.contextmanager
def devices(*kind):
    """node1 with other simulated devices."""
    try:
        nodes.admin("node1", "lab-devices", *kind)
        yield
    finally:
        cancel_jobs()
        until(lambda: not containers(), "the containers to go")
        nodes.admin("node1", "lab-devices", "none")


@contextlib.contextmanager
def no_admin(among=NODES):
    """Nodes on which no admin has done anything: without sdockerd, its directory, or the prolog and the epilog."""
    with contextlib.ExitStack() as stack:
        for node in among:
            service("pause", "sdockerd", node=node)
            stack.callback(service, "resume", "sdockerd", node=node)
            stack.enter_context(replaced("/run/sdocker", None, node))
            for hook in ("prolog", "epilog"):
                stack.enter_context(replaced(f"/etc/sdocker/{hook}", "#!/bin/sh\n", node, 0o755))
        stack.callback(cancel_jobs)
        yield


@contextlib.contextmanager
def nothing_installed(node):
    """A node with no admin that also lacks the plugin and the policy."""
    plugin = replaced("/etc/slurm/plugstack.conf.d/sdocker.conf", None, node)
    with no_admin([node]), plugin, replaced("/etc/sdocker/config.toml", None, node):
        yield


def route(name):
    return policy(f'[gpus]\nroute = "{name}"')
