"""Does on loopback what KubeRay and the kubelet would do with the chart's manifests.

Each pod is a process with that pod's variables. Its mounts are folders, and its ports free ones.
"""

import base64
import contextlib
import json
import os
import random
import re
import secrets
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import requests
import yaml

from support.chart import of_kind, ray_groups
from support.cluster import eventually
from support.programs import background

# No Ray process may look for its address, or its cloud, beyond loopback.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "AWS_EC2_METADATA_DISABLED": "true"}
_FOR_A_SERVICE = {
    "RAY_timeout_ms_task_wait_for_death_info": "0",
    "RAY_gcs_server_request_timeout_seconds": "5",
    "RAY_SERVE_KV_TIMEOUT_S": "5",
}
# What `ray start --address` does. That command wants an address other than 127.0.0.1.
_JOIN = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
node = Node(RayParams(**json.loads(sys.argv[1])), head=False)
signal.pause()
"""

PATIENCE = 180  # seconds for anything to come about, since five nodes of Ray may share two cores
# Below the ports that the kernel gives out. A pod binds its own long after it was chosen, and
# meanwhile Ray takes hundreds of those.
_PORTS = iter(random.SystemRandom().sample(range(20_000, 32_000), 1000))


def _is_free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def free_ports(count):
    return [next(filter(_is_free, _PORTS)) for _ in range(count)]


@dataclass
class Pod:
    container: dict
    ports: dict  # the local port for each of the container's
    environment: dict
    process: subprocess.Popen

    def passes(self, name):
        probe = self.container[name]
        if "exec" in probe:
            command = [_ported(word, self.ports) for word in probe["exec"]["command"]]
            return not subprocess.run(command, env=self.environment, capture_output=True).returncode
        action = probe.get("httpGet") or probe["tcpSocket"]
        named = {port["name"]: port["containerPort"] for port in self.container.get("ports", ())}
        port = self.ports[named.get(action["port"], action["port"])]
        try:
            if "path" not in action:
                socket.create_connection(("127.0.0.1", port)).close()
                return True
            return _call("GET", port, action["path"], timeout=probe["timeoutSeconds"]).ok
        except OSError:
            return False


def _call(method, port, path, **options):
    with requests.Session() as http:
        http.trust_env = False
        return http.request(method, f"http://127.0.0.1:{port}{path}", **options)


def _ported(text, ports):
    return re.sub(r"\b6379\b", str(ports[6379]), text)


class LocalKubeRay:
    def __init__(self, manifests, folder: Path, stack: contextlib.ExitStack):
        """`folder` must have a short path, for Ray's sockets."""
        self._folder, self._stack, self._manifests = folder, stack, manifests
        self._spec = of_kind(manifests, "RayService")[0]["spec"]
        (secret,) = of_kind(manifests, "Secret")
        self.keys = {name: base64.b64decode(key).decode() for name, key in secret["data"].items()}
        self._token = secrets.token_hex(32)
        self.port, self._redis_port, self._gcs_port, self._dashboard_port = free_ports(4)
        self.pods = {}

    def start(self):
        self.start_redis()
        self.start_head()
        for name, group in ray_groups(self._manifests).items():
            for index in range(group.get("replicas", 0)):
                self.start_worker(f"{name}-{index}")
        self.dashboard("PUT", json=yaml.safe_load(self._spec["serveConfigV2"]))

    def start_redis(self):
        template = of_kind(self._manifests, "StatefulSet")[0]["spec"]["template"]
        (container,), ports = template["spec"]["containers"], {6379: self._redis_port}
        environment, local = self._prepare("redis", template)
        script = _ported(local(container["args"][0]), ports).replace("* -::*", "127.0.0.1")
        assert "--bind '127.0.0.1'" in script
        pod = self._run("redis", container, ports, environment, [*container["command"], script])
        eventually(lambda: pod.passes("readinessProbe"), PATIENCE)

    def start_head(self):
        (self._folder / "ray" / "ray_current_cluster").unlink(missing_ok=True)  # a pod starts clean
        group = ray_groups(self._manifests)["head"]
        environment, (agent, client) = self._ray_environment("head", group), free_ports(2)
        storage = self._spec["rayClusterConfig"]["gcsFaultToleranceOptions"]
        environment["RAY_REDIS_ADDRESS"] = self._local_redis(storage["redisAddress"])
        environment["RAY_external_storage_namespace"] = "cluster"
        flags = group["rayStartParams"] | {
            "num-cpus": group["resources"]["CPU"],
            "num-gpus": group["resources"]["GPU"],
            "redis-password": self._value(storage["redisPassword"]),
            "node-ip-address": "127.0.0.1",
            "port": self._gcs_port,
            "dashboard-host": "127.0.0.1",
            "dashboard-port": self._dashboard_port,
            "dashboard-agent-listen-port": agent,
            "ray-client-server-port": client,
            "min-worker-port": 0,
            "max-worker-port": 0,
        }
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        container = group["template"]["spec"]["containers"][0]
        ports = {52365: agent, 8265: self._dashboard_port}
        pod = self._run("head", container, ports, environment, command)
        eventually(lambda: pod.passes("readinessProbe") and pod.passes("livenessProbe"), PATIENCE)

    def dashboard(self, method, **options):
        """Asks again while Serve's controller is starting, as KubeRay does."""
        headers, path = {"Authorization": f"Bearer {self._token}"}, "/api/serve/applications/"
        deadline = time.monotonic() + PATIENCE
        while True:
            reply = _call(
                method, self._dashboard_port, path, headers=headers, timeout=PATIENCE, **options
            )
            if reply.status_code < 500 or time.monotonic() > deadline:
                assert reply.ok, reply.text
                return reply
            time.sleep(1)

    def application(self):
        """Its status, once it runs."""
        assert all(pod.process.poll() is None for pod in self.pods.values())
        if not (found := self.dashboard("GET").json()["applications"].get("lorafleet")):
            return False
        assert found["status"] != "DEPLOY_FAILED", found
        return found["status"] == "RUNNING" and found

    def start_worker(self, name):
        """`name` is its group's, a dash and a number."""
        group = ray_groups(self._manifests)[name.partition("-")[0]]
        resources, (agent,) = {k: int(v) for k, v in group["resources"].items()}, free_ports(1)
        parameters = {
            "gcs_address": f"127.0.0.1:{self._gcs_port}",
            "node_ip_address": "127.0.0.1",
            "num_cpus": resources.pop("CPU"),
            "num_gpus": resources.pop("GPU"),
            "resources": resources,
            "object_store_memory": int(group["rayStartParams"]["object-store-memory"]),
            "dashboard_agent_listen_port": agent,
            "raylet_socket_name": str(self._folder / f"{name}.raylet"),
            "plasma_store_socket_name": str(self._folder / f"{name}.objects"),
            "min_worker_port": 0,
            "max_worker_port": 0,
        }
        environment = self._ray_environment(name, group)
        environment["RAY_gcs_rpc_server_reconnect_timeout_s"] = "600"
        container, ports = (
            group["template"]["spec"]["containers"][0],
            {52365: agent, 8000: self.port},
        )
        command = [sys.executable, "-c", _JOIN, json.dumps(parameters)]
        self._run(name, container, ports, environment, command)

    def _ray_environment(self, name, group):
        environment, local = self._prepare(name, group["template"])
        config = yaml.safe_load(
            local(group["template"]["metadata"]["annotations"]["lorafleet/config"])
        )
        config |= {"host": "127.0.0.1", "port": self.port, "log-file": str(self.log)}
        Path(environment["LORAFLEET_CONFIG"]).write_text(json.dumps(config))
        (Path(environment["HOME"]) / "ray_bootstrap_config.yaml").write_text("{}\n")
        assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
        mode = self._spec["rayClusterConfig"]["authOptions"]["mode"]
        own = {
            "RAY_AUTH_MODE": mode,
            "RAY_AUTH_TOKEN": self._token,
            "RAY_TMPDIR": str(self._folder),
        }
        return environment | _LOOPBACK | _FOR_A_SERVICE | own

    @property
    def log(self):
        """What the containers would print."""
        return self._folder / "lorafleet.log"

    def _prepare(self, name, template):
        """Makes the pod's folders. Returns its variables, and a function that makes paths local."""
        (container,), folders = template["spec"]["containers"], {}
        volumes = {volume["name"]: volume for volume in template["spec"]["volumes"]}
        for mount in container["volumeMounts"]:
            if mount["mountPath"] not in ("/tmp", "/dev/shm"):
                claim = volumes[mount["name"]].get("persistentVolumeClaim", {}).get("claimName")
                folder = self._folder / (claim or f"{name}-{mount['name']}")
                folder.mkdir(exist_ok=True)
                folders[mount["mountPath"]] = str(folder)

        def local(text):
            return re.sub(rf"(?<!\S)({'|'.join(folders)})\b", lambda m: folders[m[0]], text)

        environment = {
            name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ
        }
        for variable in container["env"]:
            value = re.sub(r"\$\((\w+)\)", lambda m: environment[m[1]], self._value(variable))
            environment[variable["name"]] = local(self._local_redis(value))
        return environment, local

    def _value(self, variable):
        source = variable.get("valueFrom")
        return self.keys[source["secretKeyRef"]["key"]] if source else variable["value"]

    def _local_redis(self, text):
        services = of_kind(self._manifests, "Service")
        (service,) = (own for own in services if own["metadata"]["name"].endswith("-redis"))
        address = f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
        return text.replace(address, f"127.0.0.1:{self._redis_port}")

    def _run(self, name, container, ports, environment, command):
        log = self._folder / f"{name}.log"
        started = background(command, log, env=environment, cwd=self._folder)
        self.pods[name] = Pod(container, ports, environment, self._stack.enter_context(started))
        return self.pods[name]
