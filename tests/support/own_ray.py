"""A Ray cluster that no launcher owns, on loopback: a head, and nodes that can be killed."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile

import psutil

from support.cluster import Cluster, alive, replicas_among

_HEAD = """
import json, os, sys
from pathlib import Path
from lorafleet.cluster.private_ray import connect_ray
from lorafleet.cluster.reaper import reaped

folder, answers = Path(sys.argv[1]), open(os.dup(1), "w", buffering=1)
os.dup2(2, 1)  # Ray prints its news, such as a node's death, to standard output
with reaped(), connect_ray(None, folder / "home", folder):
    import ray
    variables = {k: v for k, v in os.environ.items() if k.startswith("RAY_")}
    print(json.dumps([ray.get_runtime_context().gcs_address, variables]), file=answers)
    for _ in sys.stdin:
        print(sum(node["Alive"] for node in ray.nodes()), file=answers)
"""
# The head starts as a private Ray, which has one node and waits three minutes or more for it. Ray
# places replicas on a killed node until it gives that node up, so this one keeps Ray's own limit.
_MANY_NODES = {"RAY_health_check_failure_threshold": "5"}
# As ray.cluster_utils adds one. `ray start` wants the setting off that keeps Ray on loopback.
_NODE = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams

node = Node(RayParams(
    gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=1, num_gpus=int(sys.argv[2]),
    object_store_memory=256 << 20, min_worker_port=0, max_worker_port=0, node_manager_port=0,
    dashboard_agent_listen_port=None, include_log_monitor=False,
))
sys.stdin.read()
"""


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        return alive([parent, *parent.children(recursive=True)])
    return []


class OwnRay:
    def __enter__(self):
        self._stack, self.nodes = contextlib.ExitStack(), []
        self._folder = self._stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        command = [sys.executable, "-c", _HEAD, self._folder]
        self.head = self._stack.enter_context(
            subprocess.Popen(command, env=os.environ | _MANY_NODES, **pipes)
        )
        self.address, variables = json.loads(self.head.stdout.readline())
        self.env = os.environ | variables
        return self

    def __exit__(self, *error):
        for node in list(self.nodes):
            self.kill(node)
        self._stack.close()

    def count_nodes(self):
        self.head.stdin.write(b"\n")
        return int(self.head.stdout.readline())

    def add_node(self, gpus=0):
        """Ray takes its word for the GPUs."""
        private = {"HOME": f"{self._folder}/home", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1"}
        command = [sys.executable, "-c", _NODE, self.address, str(gpus)]
        self.nodes.append(subprocess.Popen(command, env=self.env | private, stdin=subprocess.PIPE))
        return self.nodes[-1]

    def kill(self, node):
        processes = family(node)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node.communicate()
        self.nodes.remove(node)
        return processes

    def replicas(self, name):
        return replicas_among([p for node in (self.head, *self.nodes) for p in family(node)], name)

    def serve(self, model, state, *flags):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        own = ["--ray-address", self.address, "--port", port, "--device", "cpu"]
        return Cluster(model, state, *own, *flags, env=self.env)
