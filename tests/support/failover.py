"""A real Redis primary and its replica, behind an address on loopback that can be moved."""

import contextlib
import socket
import socketserver
import subprocess
import threading
from pathlib import Path

import redis

from lorafleet.cluster.host.private_redis import find_server
from support.cluster import eventually


class _Forward(socketserver.BaseRequestHandler):
    """A connection stays with the server that had the address when it was made, as with DNS."""

    def handle(self):
        def pump(source, target):
            with contextlib.suppress(OSError):
                while data := source.recv(65536):
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        with socket.create_connection(("127.0.0.1", self.server.target)) as upstream:
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pump, args=(self.request, upstream), daemon=True).start()
            pump(upstream, self.request)


class Node:
    def __init__(self, stack, folder: Path):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        folder.mkdir()
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        command = [find_server(), *flags, "--repl-diskless-sync-delay", "0"]
        self.process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        stack.callback(self.process.wait)
        stack.callback(self.process.kill)
        url = f"redis://127.0.0.1:{self.port}"
        self.client = stack.enter_context(redis.Redis.from_url(url, protocol=2))
        eventually(self._answers, pause=0.02)

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()

    def follow(self, other):
        self.client.replicaof("127.0.0.1", other.port)
        eventually(lambda: self.client.info()["master_link_status"] == "up", pause=0.02)


class RedisPair(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.old, self.new = Node(self, folder / "old"), Node(self, folder / "new")
        self.new.follow(self.old)
        self._address = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Forward)
        self._address.daemon_threads, self._address.target = True, self.old.port
        threading.Thread(target=self._address.serve_forever, args=(0.05,), daemon=True).start()
        self.callback(self._address.server_close)
        self.callback(self._address.shutdown)
        self.url = f"redis://127.0.0.1:{self._address.server_address[1]}"

    def promote(self):
        """Makes the replica a primary, once it has all that was written."""
        written = self.old.client.info()["master_repl_offset"]
        eventually(lambda: self.new.client.info()["slave_repl_offset"] >= written, pause=0.02)
        self.new.client.replicaof("NO", "ONE")

    def move_address(self):
        self._address.target = self.new.port
