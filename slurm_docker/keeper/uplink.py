"""The way out of a job's networks: one slirp4netns, which makes each connection anew as the user."""

import contextlib
import fcntl
import os
import socket
import struct
import subprocess
from ipaddress import IPv4Network

from ..common import programs
from ..common.errors import SdockerError
from ..plan.networks import UPLINK_SUBNET

PROGRAM, TUNNEL, INTERFACE = "slirp4netns", "/dev/net/tun", "uplink"
WITHOUT = "--network host needs none, nor does --network none, which works with -p"
GET_ADDRESS = 0x8915
# This leads to the node's resolver, which may be on its localhost. The router bars it, as 1.0 has no --disable-dns.
RESOLVER = IPv4Network(IPv4Network(UPLINK_SUBNET)[3])


def require() -> str:
    """Returns the program's path, or raises if this node can't give a container a bridge."""
    node = os.uname().nodename
    program = programs.find(PROGRAM)
    if program is None:
        message = f"the bridge network needs {PROGRAM}, which is not installed on {node}"
        raise SdockerError(message, f"{programs.how_to_get(PROGRAM)}; {WITHOUT}")
    if not os.access(TUNNEL, os.R_OK | os.W_OK):
        message = f"the bridge network needs {TUNNEL}, which you can't open on {node}"
        raise SdockerError(message, f"ask the admins for `modprobe tun; chmod 666 {TUNNEL}`; {WITHOUT}")
    return program


def _node_address() -> str:
    """Returns the address that the node's name has, or else its first."""
    own = []
    with socket.socket(type=socket.SOCK_DGRAM) as any_socket:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(any_socket, GET_ADDRESS, struct.pack("40s", name.encode()))
                own.append(socket.inet_ntoa(answer[20:24]))
    with contextlib.suppress(OSError):
        own = socket.gethostbyname_ex(os.uname().nodename)[2] + own
    for address in own:
        if not address.startswith("127."):
            return address
    raise SdockerError("host-gateway stands for the node's IPv4 address, and it has none", "use --network host")


def resolved(extra_host: tuple[str, str]) -> tuple[str, str]:
    name, address = extra_host
    return name, _node_address() if address == "host-gateway" else address


class Uplink:
    def __init__(self, users: int, network: int) -> None:
        """Connects the namespace `network`, which belongs to the user namespace `users`."""
        argv = [require(), "--configure", "--mtu=65520", f"--cidr={UPLINK_SUBNET}", "--netns-type=path"]
        # Otherwise the gateway's address would lead to the node's localhost.
        argv.append("--disable-host-loopback")
        # The program ends when the second pipe closes, and so also if the keeper is killed.
        ready, their_ready = os.pipe()
        their_lifeline, self._lifeline = os.pipe()
        argv += [f"--ready-fd={their_ready}", f"--exit-fd={their_lifeline}", f"--userns-path=/proc/self/fd/{users}"]
        with open(os.memfd_create("errors"), errors="replace") as errors, open(ready, "rb", 0) as readiness:
            self._process = subprocess.Popen(
                [*argv, f"/proc/self/fd/{network}", INTERFACE],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                pass_fds=(users, network, their_ready, their_lifeline),
            )
            os.close(their_ready)
            os.close(their_lifeline)
            if not readiness.read(1):
                self.close()
                errors.seek(0)
                lines = [line.strip() for line in errors if not line.startswith("WARNING")]
                raise SdockerError(f"{PROGRAM} failed: {'; '.join(lines)[:400]}", WITHOUT)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._lifeline)
