"""Gives a peer the congestion control that tensorsplice chooses on loopback."""

import ctypes
import os
import socket
from pathlib import Path

# The same on every architecture.
SYS_PIDFD_GETFD = 438

libc = ctypes.CDLL(None)


def choose_reno(pid: int) -> bool:
    """No peer has a setting for it, so it is set on the listeners of the child that serves.

    Gives whether the system allowed that.
    """
    handle = os.pidfd_open(pid)
    try:
        for link in Path(f"/proc/{pid}/fd").iterdir():
            if not link.is_socket():
                continue
            copy = libc.syscall(SYS_PIDFD_GETFD, handle, int(link.name), 0)
            if copy < 0:
                # The connection that showed it to be listening may just have closed.
                if link.is_socket():
                    return False
                continue
            with socket.socket(fileno=copy) as each:
                is_listener = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if is_listener and each.family != socket.AF_UNIX:
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    finally:
        os.close(handle)
    return True
