"""The small programs that the engine finds first on its PATH. No text of a user's is in them."""

import os
import shlex
import sys
from pathlib import Path

from ..common import programs
from .settings import HOOK

PACKAGES = str(Path(__file__).parents[2])
PYTHON = "import sys; sys.path.append(sys.argv.pop(1)); from slurm_docker.engine.{0} import main; main()"
# rootlesskit runs in a user namespace from the keeper, which has the user's range already. Its child gets the same ids.
SAME_IDS = """awk '{{ print $1, $1, $3 }}' /proc/self/{0}_map > "/proc/$1/{0}_map\""""
# It refuses to start unless root has a range, which goes unused. From 1.1 on it asks getsubids, and before that it
# reads these files.
ROOTLESSKIT = """exec unshare --mount --propagation=slave sh -ec '
for file in /etc/subuid /etc/subgid; do
    if [ -e $file ]; then mount --bind "$0" $file; fi
done
exec "$@"' "${{0%/*}}/../subids" {0} "$@\""""
# runc is called several times for each container, so only one that asks for GPUs waits for Python.
RUNTIME = """for word; do
    if [ "$last" = --bundle ] && grep -qE '{0}' "$word/config.json"; then "${{0%/*}}/{1}" add "$word" || exit; fi
    last=$word
done
exec runc "$@\""""
# Containers and BuildKit's steps both start through the first runc on the PATH.
RUNC = """for word; do
    case $last in
    --bundle | --process) {0} "$PPID" "$last" "$word" "$@" || exit ;;
    start)
        own=${{0%/*}}/../docker/containers/$word
        if [ -e "$own/node-hosts" ]; then cat "$own/node-hosts" >> "$own/hosts"; fi
        if [ -s "$own/cpus" ]; then taskset -apc "$(cat "$own/cpus")" "$(cat init.pid)" > /dev/null || exit; fi ;;
    esac
    last=$word
done
exec {1} "$@\""""
# It runs in rootlesskit's namespaces, where /etc and /run are copies.
DOCKERD = """rm -rf /run/docker /run/containerd /run/xtables.lock /run/docker.sock
ln -s "$XDG_RUNTIME_DIR/docker.sock" /run/docker.sock
# The paths of dockerd's inner sockets must be short.
ln -s "$XDG_RUNTIME_DIR" /run/sdocker-engine
export XDG_RUNTIME_DIR=/run/sdocker-engine
if [ -L /etc/ssl ]; then
    certificates=$(realpath /etc/ssl); rm /etc/ssl; mkdir /etc/ssl; mount --rbind "$certificates" /etc/ssl
fi
cat "${0%/*}/../search" >> /etc/resolv.conf
"""


def _python(module: str, argument: str) -> str:
    return shlex.join([sys.executable, "-I", "-S", "-c", PYTHON.format(module), PACKAGES, argument])


def write(data: str, path: str) -> None:
    """Writes the scripts into the engine's directory. `path` is the PATH that has the real programs."""
    real = f"env PATH={shlex.quote(path)}"
    directory = f"{data}/bin"
    scripts = {
        "rootlesskit": ROOTLESSKIT.format(shlex.quote(programs.require("rootlesskit"))),
        "getsubids": "echo 0: root 1 1",
        "newuidmap": SAME_IDS.format("uid"),
        "newgidmap": SAME_IDS.format("gid"),
        "start-dockerd": f"{DOCKERD}exec {_python('strays', 'dockerd')}",
        HOOK: f'exec {_python("gpus", f"{data}/gpus.json")} "$@"',
        "runc": RUNC.format(_python("task", data), f"{real} runc"),
        # A signal from scancel may reach every process of the keeper's step, and the network must outlast it.
        "slirp4netns": f"trap '' HUP INT QUIT USR1 USR2 ALRM TERM; exec {real} slirp4netns \"$@\"",
        "nvidia-runtime": RUNTIME.format("NVIDIA_VISIBLE_DEVICES=|DOCKER_RESOURCE_GPU=", HOOK),
        "swarm-runtime": RUNTIME.format("DOCKER_RESOURCE_GPU=", HOOK),
    }
    os.makedirs(directory, exist_ok=True)
    Path(data, "subids").write_text("0:1:1\n")
    for name, text in scripts.items():
        with open(f"{directory}/{name}", "w") as file:
            file.write(f"#!/bin/sh\n{text}\n")
            os.fchmod(file.fileno(), 0o755)
