"""Opens the socket on which a server listens."""

import socket

from agentkit._values._errors import UsageError


def listen_tcp(address: str) -> socket.socket:
    """Listen on the address that a server from `register_servers` was given.

    Args:
        address: `HOST:PORT`, with an IPv6 host in brackets. The default host is 127.0.0.1, and
            port 0 takes any free port.

    Returns:
        A listening TCP socket, which the caller must close.

    Raises:
        UsageError: The address is malformed or in use, or this process may not listen on it.
    """
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    if not (port.isdecimal() and len(port) < 6 and int(port) < 65536) or "/" in host:
        raise UsageError(f"{address!r} is not an address. Write one such as 127.0.0.1:8000.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, int(port)), family=family, backlog=2048)
    except OSError as error:
        raise UsageError(f"Cannot listen on {address}: {error.strerror}.") from None
    # Connections inherit this. Without it, each reply's body would wait for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
