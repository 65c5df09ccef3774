"""Names and places that the lab's parts share."""

import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent.parent


def worker_lab(base, number):
    """Each of pytest's workers has a lab to itself, as tests stop daemons and change the policy."""
    return f"{base}-{number}" if number else base


NAME = worker_lab(os.environ.get("SDOCKER_LAB_NAME", "default"), int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]))
SUITE = os.environ.get("SDOCKER_LAB_SUITE", "trixie")
IN_VM = Path("/etc/sdocker-lab-vm").exists()
# What the nodes' scripts find as files in /lab/options. systemd would set the kernel's parameters, so it is for the VM.
OPTIONS = {
    "containerd": os.environ.get("SDOCKER_LAB_STORE") == "containerd",
    "systemd": IN_VM and os.environ.get("SDOCKER_LAB_INIT") == "systemd",
}
TOP = Path(os.environ.get("SDOCKER_LAB_DIR", "/var/cache/sdocker-lab"))
CACHE = TOP / "cache"
STATE = TOP / "running" / NAME

NODES = {"node1": "10.77.0.1", "node2": "10.77.0.2"}
USERS = {"user1": 2001, "user2": 2002, "docker1": 2003, "user3": 2004}


class LabError(Exception):
    """Something the person running the lab can act on."""


def say(text):
    print(f"lab: {text}", file=sys.stderr, flush=True)
