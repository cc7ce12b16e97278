"""Gives a peer the congestion control that tensorsplice chooses on loopback."""

import ctypes
import os
import socket
import sys
from pathlib import Path

# The same on every architecture.
SYS_PIDFD_GETFD = 438

libc = ctypes.CDLL(None, use_errno=True)


def choose_reno(pid: int) -> None:
    """No peer has a setting for it, so it is set on the listeners of the child that serves."""
    handle = os.pidfd_open(pid)
    try:
        for link in Path(f"/proc/{pid}/fd").iterdir():
            if not link.is_socket():
                continue
            copy = libc.syscall(SYS_PIDFD_GETFD, handle, int(link.name), 0)
            if copy < 0:
                # The connection that showed it to be listening may just have closed.
                if link.is_socket():
                    cause = os.strerror(ctypes.get_errno())
                    print(f"a peer keeps the system's congestion control: {cause}", file=sys.stderr)
                continue
            with socket.socket(fileno=copy) as each:
                is_listener = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if is_listener and each.family != socket.AF_UNIX:
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    finally:
        os.close(handle)
