"""A real Prometheus on loopback."""

import contextlib
import json

import requests

from support.programs import background, free_ports, listening, need


@contextlib.contextmanager
def prometheus(folder, target, key, rule_file):
    """Scrapes every second, as the job `lorafleet`. Yields a function that runs a query."""
    need("prometheus")
    job = {
        "job_name": "lorafleet",
        "static_configs": [{"targets": [target]}],
        "authorization": {"credentials": key},
    }
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "scrape_configs": [job],
        "rule_files": [str(rule_file)],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [
        *("prometheus", "--config.file", folder / "prometheus.yaml"),
        *("--storage.tsdb.path", folder / "series", "--web.listen-address", address),
    ]
    with background(command, folder / "prometheus.log") as process, requests.Session() as http:
        http.trust_env = False

        def query(expression):
            """Its values; none while the server starts."""
            if not (addresses := listening(process)):
                return []
            assert addresses == {"127.0.0.1"}
            reply = http.get(f"http://{address}/api/v1/query", params={"query": expression})
            if reply.status_code == 503:
                return []
            assert reply.ok, f"{expression}: {reply.text}"
            return [float(found["value"][1]) for found in reply.json()["data"]["result"]]

        yield query
