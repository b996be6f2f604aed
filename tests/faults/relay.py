"""A network between one test and the shared sshd, which that test may break."""

import select
import socket
import threading
from contextlib import suppress

LOOPBACK = "127.0.0.1"


class Relay:
    def __init__(self, target_port):
        self._target = (LOOPBACK, target_port)
        self._server = socket.create_server((LOOPBACK, 0))
        self.port = self._server.getsockname()[1]
        self.connections = 0
        self.cuts = 0
        self._sockets, self._silent = [], set()
        self._bytes_left = float("inf")
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.cuts += 1
        for one in list(self._sockets):
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def cut_after(self, size):
        self._bytes_left = size

    def silence(self):
        """The open connections carry nothing more, and stay open. New ones work."""
        self._silent.update(self._sockets)

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._server.accept()
                self.connections += 1
                threading.Thread(target=self._carry, args=[client], daemon=True).start()

    def _carry(self, client):
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            other = {client: server, server: client}
            self._sockets += other
            ready = select.poll()
            for one in other:
                one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                ready.register(one, select.POLLIN)
            while True:
                source = client if ready.poll()[0][0] == client.fileno() else server
                if not (data := source.recv(1 << 16)):
                    return
                self._bytes_left -= len(data)
                if self._bytes_left < 0:
                    self._bytes_left = float("inf")
                    self.cut()
                elif source not in self._silent:
                    other[source].sendall(data)
