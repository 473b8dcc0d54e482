"""A trainer pauses generation around a push. Here that holds up its own tenant, and no other."""

import asyncio
import contextlib
import time
from collections import defaultdict
from contextlib import ExitStack

from lorafleet.cluster.dispatch.pipeline_client import Ticket
from lorafleet.registry.storage.mirror import Mirror
from lorafleet.registry.storage.tenant_record import name_of

PAUSE_SECONDS = 600  # after which a pause ends by itself, in case its trainer has died


class Pauses:
    """Has one router's calls obey the pauses in its mirror of the tenants."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror, mirror.on_tenant = mirror, self._hear
        self._changed: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)  # by name
        # By a tenant's name: each running call's tenant id, and its `aborts` when the call began.
        self._running: defaultdict[str, dict[Ticket, tuple[str, int]]] = defaultdict(dict)

    def seconds_left(self, tenant: str, running: bool = False) -> float:
        """Returns for how long a new call, or one that is `running`, may still be held."""
        pause = self._mirror.known(tenant).pause
        return max(0, pause.until - time.time()) if pause and (pause.keep or not running) else 0

    async def wait(self, tenant: str, running: bool = False) -> None:
        while seconds := self.seconds_left(tenant, running):
            await self._next_change(tenant, seconds)

    async def hold_prepared(self, tenant: str, since: int | None) -> None:
        """Holds a call that a pause has overtaken, unless its tenant has aborted it.

        No pipeline has it yet, so a pause that awaits the running calls would not wait for it.
        """
        while (seconds := self.seconds_left(tenant)) and self._mirror.known(tenant).aborts == since:
            await self._next_change(tenant, seconds)

    async def _next_change(self, tenant: str, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed[name_of(tenant)].wait()

    def watch(
        self, tenant: str, ticket: Ticket, stack: ExitStack, since: int | None = None
    ) -> None:
        """Cuts a call short if its tenant aborts before `stack` closes.

        `since` is the tenant's `aborts` when the call began, before its prompt was prepared.
        """
        aborts = self._mirror.known(tenant).aborts
        if since is not None and aborts > since:
            ticket.cut_short()
        self._running[name_of(tenant)][ticket] = tenant, aborts
        stack.callback(self._end, name_of(tenant), ticket)

    def _end(self, name: str, ticket: Ticket) -> None:
        del self._running[name][ticket]
        if not self._running[name]:
            del self._running[name]

    def _hear(self, name: str) -> None:
        if changed := self._changed.pop(name, None):
            changed.set()
        for ticket, (tenant, aborts) in self._running.get(name, {}).items():
            if self._mirror.known(tenant).aborts > aborts:
                ticket.cut_short()
