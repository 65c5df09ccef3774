"""Listens on the node for -p, with the user's own rights."""

import socket
from collections.abc import Sequence

from ..common.errors import SdockerError
from ..common.frozen import replace
from ..wire.values import Port


def _listen(port: Port) -> socket.socket:
    both = not port.address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in port.address else socket.AF_INET
    try:
        return socket.create_server((port.address, port.outside), family=family, dualstack_ipv6=both)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise SdockerError(
            f"-p: can't listen on {port.address or 'the node'}, port {port.outside}: {cause}",
            f"choose a free one from 1024 on; -p {port.inside} picks one, and `sdocker port` shows it",
        ) from None


def listen(ports: Sequence[Port]) -> dict[Port, socket.socket]:
    """Each port with the number that it got."""
    listeners = [(port, _listen(port)) for port in ports]
    return {replace(port, outside=listener.getsockname()[1]): listener for port, listener in listeners}
