"""A real kube-apiserver and etcd on loopback. There is no node, so no pod ever runs."""

import contextlib
import gzip
import json
import os
import secrets
import subprocess
from pathlib import Path

from support.cluster import eventually
from support.programs import background, free_ports, listening, need, run

# KubeRay's ray.io_rayservices.yaml, plain or gzipped. Without it, a RayService may hold anything.
RAYSERVICE_CRD = os.environ.get("RAYSERVICE_CRD")


class ApiServer:
    def __init__(self, folder):
        own = {name: str(folder / name) for name in ("KUBECONFIG", "KUBECACHEDIR", "HOME")}
        self.environment = {"PATH": os.environ["PATH"], **own}

    def kubectl(self, *arguments, given=None):
        return run("kubectl", *arguments, input=given, env=self.environment)

    def helm(self, *arguments):
        return run("helm", *arguments, env=self.environment)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def create(self, manifests, *flags):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        return self.kubectl("create", "--validate=strict", "-f", "-", *flags, given=listed)

    def is_ready(self):
        command = ["kubectl", "get", "--raw", "/readyz"]
        return not subprocess.run(command, env=self.environment, capture_output=True).returncode


@contextlib.contextmanager
def api_server(folder):
    need("etcd", "kube-apiserver", "kubectl", "helm", "openssl")
    (client, peer, port), token = free_ports(3), secrets.token_hex(16)
    client, peer = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "key", 2048)
    etcd = [
        *("etcd", "--data-dir", folder / "etcd", "--unsafe-no-fsync"),
        *("--listen-client-urls", client, "--advertise-client-urls", client),
        *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
        *("--initial-cluster", f"default={peer}"),
    ]
    apiserver = [
        *("kube-apiserver", "--etcd-servers", client, "--cert-dir", folder),
        *("--bind-address", "127.0.0.1", "--secure-port", port),
        *("--advertise-address", "127.0.0.1", "--endpoint-reconciler-type", "none"),
        *("--token-auth-file", folder / "tokens", "--authorization-mode", "RBAC"),
        *("--service-account-issuer", "tests", "--service-account-key-file", folder / "key"),
        *("--service-account-signing-key-file", folder / "key"),
        *("--service-cluster-ip-range", "10.96.0.0/24"),
    ]
    place = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(folder / "apiserver.crt"),
    }
    config = {
        "clusters": [{"name": "own", "cluster": place}],
        "users": [{"name": "own", "user": {"token": token}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "current-context": "own",
    }
    (folder / "KUBECONFIG").write_text(json.dumps(config))
    (folder / "KUBECONFIG").chmod(0o600)
    server = ApiServer(folder)
    with (
        background(etcd, folder / "etcd.log", env=server.environment) as first,
        background(apiserver, folder / "apiserver.log", env=server.environment) as second,
    ):
        eventually(server.is_ready, 120)
        assert listening(first) == listening(second) == {"127.0.0.1"}
        _define_kinds(server)
        yield server


def restricted_namespace(server, name):
    """Makes a namespace that admits only restricted pods, and returns the flags that name it."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    metadata = {"name": name, "labels": labels}
    account = {"name": "default", "namespace": name}  # no controller is there to make it
    server.create(
        [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account},
        ]
    )
    return ["-n", name]


def _define_kinds(server):
    kinds = [
        _open_kind("monitoring.coreos.com", "v1", "PrometheusRule"),
        _open_kind("monitoring.coreos.com", "v1alpha1", "ScrapeConfig"),
    ]
    if RAYSERVICE_CRD:
        content = Path(RAYSERVICE_CRD).read_bytes()
        content = gzip.decompress(content) if RAYSERVICE_CRD.endswith(".gz") else content
        server.kubectl("create", "-f", "-", given=content.decode())
    else:
        kinds.append(_open_kind("ray.io", "v1", "RayService"))
    server.create(kinds)
    server.kubectl("wait", "crd", "--all", "--for", "condition=Established")


def _open_kind(group, version, kind):
    plural, anything = f"{kind.lower()}s", {"x-kubernetes-preserve-unknown-fields": True}
    schema = {"openAPIV3Schema": {"type": "object", **anything}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
