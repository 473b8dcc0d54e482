"""A Redis that can be taken away, many different adapters, and a line to each router."""

import contextlib
import signal
import tempfile
import uuid
from pathlib import Path

import httpx
import redis
from safetensors.numpy import load, save

from lorafleet.cluster.host.private_redis import private_redis
from support.cluster import eventually

ADMIN_KEY = "keeper"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class OwnRedis:
    def __enter__(self):
        self._stack = contextlib.ExitStack()
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        server = private_redis(folder, folder / "redis.sock")
        self.url, self._server = self._stack.enter_context(server)
        self.client = redis.Redis.from_url(self.url, decode_responses=True, protocol=2)
        return self

    def __exit__(self, *error):
        self.client.close()
        self._stack.close()

    @contextlib.contextmanager
    def killed(self):
        self._server.process.kill()
        self._server.process.wait()
        try:
            yield
        finally:
            assert self._server.poll() is None  # which starts it again

    @contextlib.contextmanager
    def frozen(self):
        self._server.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._server.process.send_signal(signal.SIGCONT)


def variant(folder, number):
    """The files of an adapter like the one in `folder`, with weights of its own. It is quick."""
    tensors = load((folder / WEIGHTS).read_bytes())
    scaled = {key: tensor * (1 + number / 65536) for key, tensor in tensors.items()}
    return {CONFIG: (folder / CONFIG).read_bytes(), WEIGHTS: save(scaled)}


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def code(response):
    return response.status_code, response.json()["error"]["code"]


class Line:
    """One connection, and so one router."""

    def __init__(self, url):
        limits = httpx.Limits(max_connections=1, keepalive_expiry=None)
        self.http = httpx.Client(base_url=url, limits=limits, timeout=120, trust_env=False)

    def call(self, key, method, path, headers=None, **options):
        return self.http.request(method, path, headers=bearer(key) | (headers or {}), **options)

    def put(self, key, name, files, **query):
        parts = [("files", file) for file in files.items()]
        return self.call(key, "PUT", f"/v1/adapters/{name}", files=parts, params=query)

    def patch(self, key, name, **body):
        return self.call(key, "PATCH", f"/v1/adapters/{name}", json=body)

    def complete(self, key, model, prompt=(5, 6, 7), **options):
        body = {"model": model, "prompt": prompt, "max_tokens": 1, "ignore_eos": True} | options
        return self.call(key, "POST", "/v1/completions", json=body)

    def served(self, key, model):
        response = self.complete(key, model)
        assert response.status_code == 200, response.text
        return response.headers["X-Lorafleet-Adapter"]

    def admin(self, method, path="", **options):
        return self.call(ADMIN_KEY, method, f"/admin/tenants{path}", **options)

    def new_tenant(self, **body):
        """Its name and its key."""
        response = self.admin("POST", json={"name": f"t{uuid.uuid4().hex[:8]}"} | body)
        assert response.status_code == 201, response.text
        return response.json()["name"], response.json()["api_key"]


@contextlib.contextmanager
def lines_to_each(cluster, each=1):
    """As many lines to every router, in turn. The kernel picks a router for each connection."""
    found = {router: [] for router in cluster.replicas("Router")}
    with contextlib.ExitStack() as stack:

        def connect():
            line = Line(cluster.url)
            stack.callback(line.http.close)
            stream = line.http.get("/health").extensions["network_stream"]
            own = stream.get_extra_info("client_addr")
            for router, lines in found.items():
                if any(tuple(c.raddr) == own for c in router.net_connections("tcp4")):
                    lines.append(line)
            return all(len(lines) >= each for lines in found.values())

        eventually(lambda: connect() or connect() or connect(), 60)
        yield [lines[turn] for turn in range(each) for lines in found.values()]
