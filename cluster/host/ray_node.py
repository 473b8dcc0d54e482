"""The head node of the private Ray: only the processes that Serve needs, started with patience.

It overrides private parts of Ray, whose minor version is pinned. Import it only through
`private_ray.connect_ray`, which sets the variables that Ray reads when it is imported.
"""

# Those parts have no type annotations.
# mypy: disable-error-code="no-untyped-call, attr-defined"

import contextlib
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from ray import _raylet
from ray._private import node, ray_constants, services

_NO_PORT = -1


@contextlib.contextmanager
def lean_head(patience: float, log_monitor: bool) -> Iterator[None]:
    """Makes a `ray.init` within the block start such a node, and wait `patience` seconds for it."""

    class Head(node.Node):
        def __init__(self, ray_params: Any, **options: Any) -> None:
            ray_params.no_monitor = True  # the autoscaler, which has no machines to add
            ray_params.include_log_monitor = log_monitor
            super().__init__(ray_params, **options)

        def start_api_server(self, **options: Any) -> None:
            """Leaves out the dashboard's process, which Ray starts even with no dashboard."""

        def start_ray_processes(self) -> None:
            """Also waits for the raylet, to which Ray would give only a fixed 30 s."""
            self._announce_ports()
            super().start_ray_processes()
            deadline = time.monotonic() + patience
            while not (dead := self.dead_processes()):
                if self.get_gcs_client().get_all_node_info(timeout=patience):
                    return
                if time.monotonic() > deadline:
                    raise TimeoutError(f"its raylet did not answer in {patience:.0f} s")
                time.sleep(0.1)
            raise RuntimeError(f"its {dead[0][0]} ended with {dead[0][1].returncode}")

        def _announce_ports(self) -> None:
            """Writes the files in which a raylet looks for its agents' ports.

            It gives them a fixed 15 s to write those themselves, and then dies.
            """
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = self._ray_params.runtime_env_agent_port = free.getsockname()[1]
            ports = {
                _raylet.RUNTIME_ENV_AGENT_PORT_NAME: port,
                _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME: _NO_PORT,
                _raylet.METRICS_AGENT_PORT_NAME: _NO_PORT,
                _raylet.METRICS_EXPORT_PORT_NAME: _NO_PORT,
            }
            for name, number in ports.items():
                _raylet.persist_port(self.get_session_dir_path(), self.node_id, name, number)

    python_for = services._build_python_executable_command_memory_profileable

    def stand_in(component: str, *others: Any) -> list[str]:
        """A raylet must have a dashboard agent, so it gets one that only waits for it to end."""
        if component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT:
            return [sys.executable, "-I", "-S", "-c", "open(0).read()"]
        return list(python_for(component, *others))

    with (
        mock.patch.object(node, "Node", Head),
        mock.patch.object(services, python_for.__name__, stand_in),
    ):
        yield
