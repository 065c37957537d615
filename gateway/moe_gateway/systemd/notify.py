"""sd_notify: one datagram to the socket that systemd names. Elsewhere it does nothing."""

import contextlib
import os
import socket

from moe_gateway.terminal import printable


def is_watched() -> bool:
    return os.environ.get("NOTIFY_SOCKET", "").startswith(("/", "@"))


def notify(**fields: object) -> None:
    if not is_watched():
        return
    address = os.environ["NOTIFY_SOCKET"]
    text = "\n".join(f"{name}={printable(str(value))[:1000]}" for name, value in fields.items())
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
        address = "\0" + address[1:] if address.startswith("@") else address
        sender.sendto(text.encode(), socket.MSG_DONTWAIT, address)
