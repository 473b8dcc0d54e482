"""Builds and runs the Serve application: the routers, and a gang of shards for each pipeline."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

from ray import serve
from ray.exceptions import RayActorError
from ray.serve.config import (
    AutoscalingConfig,
    AutoscalingPolicy,
    GangSchedulingConfig,
    RequestRouterConfig,
)
from ray.serve.handle import DeploymentHandle

from lorafleet.cluster.config.blueprint import Blueprint
from lorafleet.cluster.deploy import discovery
from lorafleet.cluster.deploy.autoscaling import Policy
from lorafleet.cluster.deploy.gang_router import GangRouter
from lorafleet.cluster.deploy.router_replica import Router
from lorafleet.cluster.deploy.stage_replica import StageReplica
from lorafleet.cluster.host.private_ray import ray_fault
from lorafleet.registry.errors import SetupError
from lorafleet.registry.storage.redis_client import connect_blocking

log = logging.getLogger(__name__)
_QUIET = {"enable_access_log": False, "log_level": "WARNING"}
_HEALTH_SECONDS = 6  # Serve replaces a replica that misses three checks in a row


def build(blueprint: Blueprint) -> serve.Application:
    """Returns the application, for the launcher or KubeRay to deploy."""
    settings, members = blueprint.settings, blueprint.gang_size
    stage = serve.deployment(StageReplica).options(
        **_count(blueprint),
        gang_scheduling_config=GangSchedulingConfig(gang_size=members) if members > 1 else None,
        ray_actor_options={
            "num_cpus": 0.001,
            "num_gpus": blueprint.device_share * blueprint.on_gpu,
        },
        request_router_config=RequestRouterConfig(request_router_class=GangRouter),  # type: ignore[arg-type]
        max_ongoing_requests=100_000,  # every router asks for the address at once
        graceful_shutdown_timeout_s=settings.pipeline_drain_seconds + 10,
        graceful_shutdown_wait_loop_s=0.1,
        health_check_period_s=2,
        health_check_timeout_s=_HEALTH_SECONDS,
        logging_config=_QUIET,
    )
    router = serve.deployment(Router).options(
        num_replicas=settings.routers,
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_timeout_s=settings.router_drain_seconds + 10,
        graceful_shutdown_wait_loop_s=0.1,
        health_check_period_s=2,
        health_check_timeout_s=_HEALTH_SECONDS,
        logging_config=_QUIET,
    )
    return router.bind(blueprint, stage.bind(blueprint))


def _count(blueprint: Blueprint) -> dict[str, Any]:
    """Returns Serve's options for the number of stage replicas: fixed, or autoscaled."""
    settings, members = blueprint.settings, blueprint.gang_size
    if settings.most_pipelines == settings.pipelines:
        return {"num_replicas": settings.pipelines * members}
    scaling = AutoscalingConfig(
        min_replicas=settings.pipelines * members,
        max_replicas=settings.most_pipelines * members,
        metrics_interval_s=1,
        look_back_period_s=5,
        upscale_delay_s=5,
        downscale_delay_s=settings.scale_down_seconds,
        policy=AutoscalingPolicy(policy_function=Policy, policy_kwargs={"stages": members}),
    )
    return {"autoscaling_config": scaling}


@contextlib.contextmanager
def running(blueprint: Blueprint) -> Iterator[None]:
    """Deploys the application, and enters the block once every router sees every pipeline.

    On leaving, it drains the routers before the stages go, so that running requests can finish.
    """
    name = f"lorafleet-{blueprint.cluster}"
    # Serve's proxy buffers a request's body without limit, so each router listens for itself.
    serve.start(proxy_location="Disabled", logging_config=_QUIET)
    try:
        target = serve.RunTarget(build(blueprint), name=name, route_prefix=None)
        (routers,) = serve.run_many([target], wait_for_applications_running=False)
        _wait_until_running(blueprint, name, routers)
    except BaseException:
        if blueprint.settings.ray_address:  # a private Ray takes everything with it
            serve.delete(name)
        raise
    try:
        yield
    finally:
        if not ray_fault():
            log.info("Draining.")
            try:
                seconds = blueprint.settings.router_drain_seconds + 10
                routers.broadcast("drain").results(timeout_s=seconds)
            except Exception as error:  # noqa: BLE001 (each also drains when Serve stops it)
                log.warning("Not every router drained when it was asked to: %r", error)
            serve.delete(name)


def _wait_until_running(blueprint: Blueprint, name: str, routers: DeploymentHandle[Router]) -> None:
    """Waits for the application. A replica's failure to start is raised as a SetupError."""
    with connect_blocking(blueprint.redis_url) as client:
        while True:
            if message := client.get(discovery.fatal_key(blueprint.cluster)):
                raise SetupError(message.decode())
            if fault := ray_fault():
                raise SetupError(fault)
            status = serve.status().applications[name]
            if status.status == "DEPLOY_FAILED":
                causes = "\n".join(deployment.message for deployment in status.deployments.values())
                raise SetupError(f"The cluster did not start. {status.message}\n{causes}")
            if status.status == "RUNNING":
                with contextlib.suppress(TimeoutError, RayActorError):  # slow, or being replaced
                    seen = routers.broadcast("count_pipelines").results(timeout_s=60)
                    if min(seen) >= blueprint.settings.pipelines:
                        return
            time.sleep(0.2)
