"""A relay on loopback that behaves as a bad network does, or as an HTTP proxy."""

import select
import socket
import threading
from contextlib import suppress

_DATA, _RST_STREAM, _CANCEL = 0, 3, 8


def _in_background(function, *args):
    def run():
        with suppress(OSError):
            function(*args)

    threading.Thread(target=run, daemon=True).start()


class Link:
    """Relays every connection to one server, each direction in a thread of its own."""

    def __init__(self, server):
        host, port = server.address.split(":")
        self._server = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = []
        self._closed = threading.Event()
        self.connections = 0
        # How many of them the caller has closed.
        self.abandoned = 0
        self.carried = {"up": 0, "down": 0}
        # This many connections, counted from the first, stay open but carry nothing more.
        self.silent = 0
        # The first connection goes silent once a direction has carried this many bytes.
        self.silent_after = {}
        self.bytes_per_second = {}
        # This many replies are reset after their first large DATA frame.
        self.resets = 0
        # The targets of those who took it for an HTTP proxy, if `tunnels` is a list.
        self.tunnels = None
        _in_background(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()
        for each in [self._listener, *self._sockets]:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            caller, server = self._listener.accept()[0], socket.create_connection(self._server)
            self._sockets += [caller, server]
            self.connections += 1
            if self.tunnels is not None:
                self._answer_connect(caller)
            replies = self._frames(server) if self.resets else self._pieces(server)
            _in_background(self._carry, self.connections, "up", self._pieces(caller), server)
            _in_background(self._await_hang_up, caller)
            _in_background(self._carry, self.connections, "down", replies, caller)

    def _answer_connect(self, caller):
        with caller.makefile("rb") as head:
            self.tunnels.append(head.readline().split()[1].decode())
            while head.readline().strip():
                pass
        caller.sendall(b"HTTP/1.0 200 OK\r\n\r\n")

    def _carry(self, number, way, pieces, sink):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for piece in pieces:
            if way in self.silent_after and self.carried[way] >= self.silent_after[way]:
                self.silent = max(self.silent, 1)
            if number <= self.silent:
                return
            self.carried[way] += len(piece)
            sink.sendall(piece)
            if way in self.bytes_per_second:
                self._closed.wait(len(piece) / self.bytes_per_second[way])
        if number > self.silent:
            sink.shutdown(socket.SHUT_WR)

    def _await_hang_up(self, caller):
        watch = select.poll()
        watch.register(caller, select.POLLRDHUP)
        watch.poll()
        self.abandoned += 1

    @staticmethod
    def _pieces(source):
        with suppress(ConnectionResetError):
            while piece := source.recv(1 << 14):
                yield piece

    def _frames(self, source):
        last_reset = None
        with source.makefile("rb") as wire:
            while len(head := wire.read(9)) == 9:
                length, kind, stream = int.from_bytes(head[:3]), head[3], head[5:]
                yield head + wire.read(length)
                if self.resets and kind == _DATA and length > 10_000 and stream != last_reset:
                    self.resets, last_reset = self.resets - 1, stream
                    yield bytes([0, 0, 4, _RST_STREAM, 0]) + stream + _CANCEL.to_bytes(4)
