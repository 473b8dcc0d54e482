"""Tells Serve which replica leads a pipeline. Which pipeline to use is decided in routing.py."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class GangRouter(RequestRouter):
    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """A call's first argument names its pipeline.

        With no candidate Serve spins and freezes the event loop, so a call for a pipeline that is
        gone goes to any replica, which disowns it.
        """
        wanted = pending_request.args[0] if pending_request and pending_request.args else None
        own = [r for r in candidate_replicas if r.replica_metadata.get("leads") == wanted]
        return [own or candidate_replicas]
