"""A local stand-in for the hub, which holds the one repository org/repo."""

import contextlib
import hashlib
import http.server
import io
import json
import shutil
import threading
from types import SimpleNamespace

from huggingface_hub import constants

_API = "/api/models/org/repo"


@contextlib.contextmanager
def local_hub(monkeypatch, revisions):
    """`revisions` has each one's files by name. Their commits are aaa…, bbb… and so on."""
    pages, requests = {}, []
    state = SimpleNamespace(requests=requests, failing=None)  # the status of every reply, if set
    for letter, (revision, files) in zip("abcdef", revisions.items(), strict=False):
        commit = letter * 40
        siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
        info = json.dumps({"id": "org/repo", "sha": commit, "siblings": siblings}).encode()
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        own = {f"/org/repo/resolve/{commit}/{name}": data for name, data in files.items()}
        own[f"{_API}/revision/{revision}"] = info
        own[f"{_API}/tree/{commit}"] = json.dumps(tree).encode()
        if revision == "main":
            own[_API] = info
        pages |= {path: (commit, body) for path, body in own.items()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def send_head(self):
            requests.append(path := self.path.partition("?")[0])
            commit, body = pages.get(path, ("", b""))
            if state.failing:
                commit, body = "", b""
            self.send_response(state.failing or (200 if commit else 404))
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            return io.BytesIO(body)

        do_HEAD = send_head

        def do_GET(self):
            shutil.copyfileobj(self.send_head(), self.wfile)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        try:
            yield state
        finally:
            server.shutdown()
