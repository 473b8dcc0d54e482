"""A reverse proxy on loopback, which serves a router under a path prefix and nothing beside it."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

PREFIX = "/team/lora"


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward(self):
        if not self.path.startswith(f"{PREFIX}/"):
            self.server.strays.append(self.path)
            return self.send_error(404)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with contextlib.closing(http.client.HTTPConnection(self.server.behind)) as router:
            router.request(self.command, self.path.removeprefix(PREFIX), body, dict(self.headers))
            reply = router.getresponse()
            content = reply.read()
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("transfer-encoding", "content-length"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        cut = self.close_connection = self.server.cuts(self.path)
        self.wfile.write(content[: len(content) // 2] if cut else content)

    do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = forward

    def log_message(self, *what):
        """The router logs every request."""


@contextlib.contextmanager
def proxy_to(url):
    """Its `strays` are the paths outside the prefix. It breaks off the replies that it `cuts`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Forward) as server:
        server.behind, server.strays, server.cuts = urlsplit(url).netloc, [], lambda path: False
        server.url = f"http://127.0.0.1:{server.server_port}{PREFIX}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
