"""A real `lorafleet serve` in a child process, and a client for it."""

import contextlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "lorafleet.cluster.cli"]
BASE = "base"


def eventually(condition, seconds=20, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"not so after {seconds} s"
        time.sleep(pause)
    return found


def alive(processes):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if lives(process)]


def replicas_among(processes, name):
    def is_one(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return re.search(rf"ServeReplica.*:{name}\b", " ".join(process.cmdline()))

    return [process for process in alive(processes) if is_one(process)]


class Client:
    def __init__(self, url, key=None):
        self.url = url
        self.http = requests.Session()
        self.http.trust_env = False
        self.http.headers.update({"Authorization": f"Bearer {key}"} if key else {})
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)

    def call(self, method, path, **options):
        return self.http.request(method, self.url + path, **{"timeout": 300} | options)

    def put(self, name, folder, **query):
        paths = (
            [folder]
            if Path(folder).is_file()
            else [p for p in Path(folder).iterdir() if p.is_file()]
        )
        files = [("files", (Path(path).name, Path(path).read_bytes())) for path in paths]
        return self.call("PUT", f"/v1/adapters/{name}", files=files, params=query)

    def curl(self, name, folder):
        """Uploads as the README does, streaming from disk. Returns the report."""
        parts = [arg for path in folder.glob("adapter_*") for arg in ("-F", f"files=@{path}")]
        command = ["curl", "-s", "--noproxy", "*", "-X", "PUT", f"{self.url}/v1/adapters/{name}"]
        return json.loads(subprocess.check_output([*command, *parts]))

    def add(self, name, folder, **query):
        response = self.put(name, folder, **query)
        assert response.status_code == 201, response.text
        return response.json()

    def complete(self, model, prompt, **options):
        body = {"model": model, "prompt": prompt, "temperature": 0, "return_token_ids": True}
        return self.call(
            "POST", "/v1/completions", json=body | options, stream=options.get("stream", False)
        )

    def score(self, model, prompt, max_tokens=6):
        """The greedy tokens, and the log-probabilities of prompt[1:] and of those."""
        response = self.complete(
            model, prompt, max_tokens=max_tokens, echo=True, logprobs=0, ignore_eos=True
        )
        assert response.status_code == 200, response.text
        (choice,) = response.json()["choices"]
        return choice["token_ids"][len(prompt) :], choice["logprobs"]["token_logprobs"][1:]

    def metric(self, name, **labels):
        response = self.call("GET", "/metrics")
        assert response.status_code == 200
        samples = (
            s for family in text_string_to_metric_families(response.text) for s in family.samples
        )
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    def assert_nothing_held(self):
        """By any pipeline that answers, once the requests so far have had time to end."""
        names = [
            "requests_running",
            "requests_waiting",
            "slot_leases",
            "slots_leased",
            "kv_pages_held",
        ]
        eventually(lambda: all(set(self.metric(f"lorafleet_{name}")) == {0} for name in names))


class Cluster(Client):
    def __init__(self, model, state, *flags, command=COMMAND, key=None, **popen):
        self.state = Path(state)
        self.state.mkdir(parents=True, exist_ok=True)
        self.log = self.state / f"test-{time.monotonic_ns()}.log"
        arguments = [
            "serve",
            model,
            "--state-dir",
            state,
            "--port",
            0,
            "--served-model-name",
            BASE,
            *flags,
        ]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [*map(str, [*command, *arguments])], stdout=log, stderr=log, **popen
            )
        self._family = set()
        try:
            super().__init__(eventually(self._announced, 400), key)
        except BaseException:
            self.kill()
            raise

    def _announced(self):
        assert self.process.poll() is None, self.log.read_text()
        found = re.search(r'lorafleet serves .* at ([^\s"]+)', self.log.read_text())
        return found and found[1]

    def __enter__(self):
        return self

    def __exit__(self, kind, *error):
        if kind:
            print(self.log.read_text()[-6000:])
        try:
            if self.process.poll() is None:
                self.stop()
        finally:
            self.kill()

    def family(self):
        """Every process that this start has had, as far as it was seen."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                self._family |= {*psutil.Process(self.process.pid).children(recursive=True)}
        return list(self._family)

    def replicas(self, name):
        return replicas_among(self.family(), name)

    def stop(self):
        family = self.family()
        self.process.terminate()
        assert self.process.wait(90) == 0, self.log.read_text()
        eventually(lambda: not alive(family), 10)

    def kill(self):
        family = self.family()
        self.process.kill()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def stored(self):
        return sorted(
            path for path in (self.state / "store" / "adapters").rglob("*") if path.is_file()
        )
