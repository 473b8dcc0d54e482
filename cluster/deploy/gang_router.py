"""Sends a Serve call to a pipeline's stage 0. dispatch/routing.py chooses the pipeline."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class GangRouter(RequestRouter):
    """Serve's request router for the stages. Routers use it only to ask for an address."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Returns the replica that leads the pipeline named by the call's first argument.

        With no candidate Serve spins and freezes the event loop, so a call for a pipeline that is
        gone goes to any replica, which answers None.
        """
        wanted = pending_request.args[0] if pending_request and pending_request.args else None
        own = [r for r in candidate_replicas if r.replica_metadata.get("leads") == wanted]
        return [own or candidate_replicas]
