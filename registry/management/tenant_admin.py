"""The admin makes, changes and deletes tenants and their API keys through this module."""

import asyncio
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from lorafleet.registry.errors import Denied, brief
from lorafleet.registry.storage import redis_client, redis_keys
from lorafleet.registry.storage.catalogue import Catalogue, keys_of
from lorafleet.registry.storage.change_feed import AuditedAction, audit, publish
from lorafleet.registry.storage.mirror import TRUST_SECONDS
from lorafleet.registry.storage.storage_quota import check_actor
from lorafleet.registry.storage.tenant_record import (
    DEFAULT_TENANT,
    TENANT_NAME,
    ApiKey,
    Quota,
    Scope,
    Tenant,
    name_of,
)

ADMIN = "admin"
MOST_KEYS = 100
_T = TypeVar("_T")


def no_tenant(name: str) -> Denied:
    return Denied("tenant_not_found", 404, f"There is no tenant {brief(name)}.")


class TenantAdmin:
    """Manages tenants by name. When a call returns, every router in reach obeys its change."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue, self._redis = catalogue, catalogue.redis
        self._transactions = redis_client.Transactions(catalogue.redis)

    async def get(self, name: str, deleted_too: bool = False) -> Tenant:
        stored = re.fullmatch(TENANT_NAME, name) and await self._redis.get(redis_keys.TENANT + name)
        return _existing(stored, name, deleted_too)

    async def page(self, after: str, limit: int) -> list[Tenant]:
        names = await self._redis.zrangebylex(redis_keys.TENANT_NAMES, f"({after}", "+", 0, limit)
        names = sorted(name for name in {*names, DEFAULT_TENANT} if name > after)[:limit]
        stored = names and await self._redis.mget([redis_keys.TENANT + name for name in names])
        return [Tenant.decode(*pair) for pair in zip(stored, names, strict=True)]

    async def create(self, name: str, weight: float, quota: Quota) -> tuple[Tenant, str]:
        """Makes a tenant, and returns it with the secret of its first API key."""

        def make(stored: str | None) -> tuple[Tenant, tuple[Tenant, str]]:
            last = Tenant.decode(stored, name)
            if name == DEFAULT_TENANT or (stored and not last.deleted):
                raise Denied("tenant_exists", 409, f"There is a tenant {name} already.")
            tenant = Tenant(name, int(time.time()), last.generation + bool(stored), weight, quota)
            return tenant, (tenant, tenant.issue("manage")[1])

        return await self._write(name, "create_tenant", make)

    async def amend(self, name: str, weight: float | None, quota: dict[str, int | None]) -> Tenant:
        def change(tenant: Tenant) -> Tenant:
            tenant.weight = weight or tenant.weight
            tenant.quota = msgspec.structs.replace(tenant.quota, **quota)
            return tenant

        return await self._change(name, "change_tenant", change)

    async def delete(self, name: str) -> None:
        def change(tenant: Tenant) -> None:
            if name == DEFAULT_TENANT:
                raise Denied("tenant_in_use", 409, f"The tenant {name} always exists.")
            tenant.deleted, tenant.keys = True, []

        await self._change(name, "delete_tenant", change)
        await self.purge()

    async def add_key(self, name: str, scope: Scope, label: str) -> tuple[ApiKey, str]:
        def change(tenant: Tenant) -> tuple[ApiKey, str]:
            if len(tenant.keys) >= MOST_KEYS:
                raise Denied("too_many_keys", 409, f"A tenant may have {MOST_KEYS} keys.")
            return tenant.issue(scope, label)

        return await self._change(name, "add_key", change, wait=False)

    async def revoke_key(self, name: str, key_id: str) -> None:
        await self._change(name, "revoke_key", lambda tenant: _take_key(tenant, key_id))

    async def rotate_key(self, name: str, key_id: str) -> tuple[ApiKey, str]:
        def change(tenant: Tenant) -> tuple[ApiKey, str]:
            old = _take_key(tenant, key_id)
            return tenant.issue(old.scope, old.label)

        return await self._change(name, "rotate_key", change)

    async def change_own(
        self, tenant_id: str, deed: AuditedAction, change: Callable[[Tenant], None]
    ) -> None:
        """Makes a change that a tenant asks for itself. It does not wait for other routers."""

        def apply(stored: str | None) -> tuple[Tenant, None]:
            tenant = Tenant.decode(stored, name_of(tenant_id))
            check_actor(tenant, tenant_id, deed.actor)
            change(tenant)
            return tenant, None

        await self._write(name_of(tenant_id), deed.action, apply, deed.actor)

    async def purge(self) -> None:
        """Hands deleted tenants' files to the collector. Their usage and audit trail stay."""
        for tenant in await self._redis.smembers(redis_keys.PURGING):
            async for page in self._catalogue.pages(tenant):
                now, batch = await self._catalogue.now(), self._redis.pipeline()
                batch.zrem(redis_keys.NAMES + tenant, *page)
                batch.hdel(redis_keys.PINS, *(f"{tenant}:{name}" for name in page))
                for key in {key for record in page.values() for key in keys_of(tenant, record)}:
                    batch.delete(redis_keys.USERS + key).zadd(redis_keys.GARBAGE, {key: now})
                await batch.execute()
            places = [
                p async for p in self._redis.scan_iter(redis_keys.record(tenant, "*"), 10_000)
            ]
            places += (p + tenant for p in (redis_keys.BYTES, redis_keys.PAST, redis_keys.METADATA))
            batch = self._redis.pipeline().unlink(*places)
            await batch.srem(redis_keys.PURGING, tenant).execute()

    async def _change(
        self, name: str, action: str, change: Callable[[Tenant], _T], wait: bool = True
    ) -> _T:
        """Lets `change` edit a tenant, and with `wait` returns once no mirror has the old one.

        Routers ask Redis about API keys that they do not know, so a new one needs no wait.
        """

        def apply(stored: str | None) -> tuple[Tenant, _T]:
            tenant = _existing(stored, name)
            return tenant, change(tenant)

        await self.get(name)
        result = await self._write(name, action, apply)
        if wait:
            await asyncio.sleep(TRUST_SECONDS)
        return result

    async def _write(
        self,
        name: str,
        action: str,
        make: Callable[[str | None], tuple[Tenant, _T]],
        actor: str = ADMIN,
    ) -> _T:
        """Commits the tenant that `make` builds from the stored one, with an audit entry.

        `make` runs again if another writer came between.
        """

        async def attempt(transaction: Any) -> _T:
            await transaction.watch(redis_keys.TENANT + name)
            stored = await transaction.get(redis_keys.TENANT + name)
            tenant, result = make(stored)
            rejections = await transaction.hkeys(redis_keys.REJECTIONS)
            transaction.multi()
            write_tenant(transaction, tenant)
            if tenant.deleted:
                transaction.srem(redis_keys.OWNERS, tenant.id)
                transaction.sadd(redis_keys.PURGING, tenant.id)
                if own := [field for field in rejections if field.startswith(f"{name}:")]:
                    transaction.hdel(redis_keys.REJECTIONS, *own)
            facts = _difference(Tenant.decode(stored, name), tenant)
            audit(transaction, tenant.id, AuditedAction(actor, action), facts)
            await transaction.execute()
            return result

        # The admin queues apart, so that a tenant's flood cannot put off its own revocation.
        return await self._transactions.run(attempt, name, actor == ADMIN)


def write_tenant(transaction: Any, tenant: Tenant) -> None:
    """Queues a tenant's write in `transaction`, with its place in the list of names."""
    publish(transaction, redis_keys.TENANT + tenant.name, msgspec.json.encode(tenant))
    if tenant.deleted:
        transaction.zrem(redis_keys.TENANT_NAMES, tenant.name)
    else:
        transaction.zadd(redis_keys.TENANT_NAMES, {tenant.name: 0})


def _existing(stored: str | None, name: str, deleted_too: bool = False) -> Tenant:
    tenant = Tenant.decode(stored, name)
    if not (stored or name == DEFAULT_TENANT) or (tenant.deleted and not deleted_too):
        raise no_tenant(name)
    return tenant


def _take_key(tenant: Tenant, key_id: str) -> ApiKey:
    for at, key in enumerate(tenant.keys):
        if key.id == key_id:
            return tenant.keys.pop(at)
    # The id is not repeated: it may be a secret, given in its place by mistake.
    raise Denied("key_not_found", 404, f"{tenant.name} has no key with that id.")


def _difference(before: Tenant, after: Tenant) -> dict[str, Any]:
    facts: dict[str, Any] = {
        field: getattr(after, field)
        for field in ("weight", "quota")
        if before.deleted or getattr(after, field) != getattr(before, field)
    }
    for key in set(after.keys) - set(before.keys):
        facts |= {"key": key.id, "scope": key.scope}
    if revoked := [key.id for key in before.keys if key not in after.keys]:
        facts["revoked"] = revoked
    return facts
