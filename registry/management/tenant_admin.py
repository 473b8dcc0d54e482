"""Making, changing and deleting tenants.

lorafleet:accounts        sorted set of the names of the tenants that exist
lorafleet:account:NAME    a Tenant, as JSON
lorafleet:purging         set of the ids of deleted tenants that may still have adapters
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from redis.exceptions import WatchError

from lorafleet.registry.errors import Denied, brief
from lorafleet.registry.storage.catalogue import ACCOUNT, RECORD, Catalogue, keys_of
from lorafleet.registry.storage.change_feed import AuditedAction, audit, publish
from lorafleet.registry.storage.mirror import TRUST_SECONDS
from lorafleet.registry.storage.storage_quota import PINS
from lorafleet.registry.storage.tenant_record import (
    DEFAULT_TENANT,
    TENANT_NAME,
    ApiKey,
    Quota,
    Scope,
    Tenant,
)

ADMIN = "admin"
MOST_KEYS = 100
_T = TypeVar("_T")


def no_tenant(name: str) -> Denied:
    return Denied("tenant_not_found", 404, f"There is no tenant {brief(name)}.")


class TenantAdmin:
    """When a call returns, every router that reaches Redis knows of its change."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue, self._redis = catalogue, catalogue.redis

    async def get(self, name: str, deleted_too: bool = False) -> Tenant:
        stored = await self._redis.get(ACCOUNT + name) if re.fullmatch(TENANT_NAME, name) else None
        return _existing(stored, name, deleted_too)

    async def page(self, after: str, limit: int) -> list[Tenant]:
        names = await self._redis.zrangebylex("lorafleet:accounts", f"({after}", "+", 0, limit)
        names = sorted(name for name in {*names, DEFAULT_TENANT} if name > after)[:limit]
        stored = names and await self._redis.mget([ACCOUNT + name for name in names])
        return [Tenant.decode(*pair) for pair in zip(stored, names, strict=True)]

    async def create(self, name: str, weight: float, quota: Quota) -> tuple[Tenant, str]:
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

    async def purge(self) -> None:
        """Hands deleted tenants' files to the collector. Their usage and audit trail stay."""
        for tenant in await self._redis.smembers("lorafleet:purging"):
            async for page in self._catalogue.pages(tenant):
                now, batch = await self._catalogue.now(), self._redis.pipeline()
                batch.zrem(f"lorafleet:names:{tenant}", *page)
                batch.hdel(PINS, *(f"{tenant}:{name}" for name in page))
                for key in {key for record in page.values() for key in keys_of(tenant, record)}:
                    batch.delete(f"lorafleet:users:{key}").zadd("lorafleet:garbage", {key: now})
                await batch.execute()
            places = [p async for p in self._redis.scan_iter(f"{RECORD}{tenant}:*", 10_000)]
            batch = self._redis.pipeline().unlink(f"lorafleet:bytes:{tenant}", *places)
            await batch.srem("lorafleet:purging", tenant).execute()

    async def _change(
        self, name: str, action: str, change: Callable[[Tenant], _T], wait: bool = True
    ) -> _T:
        """Routers ask Redis about keys that they do not know, so a new key needs no wait."""

        def apply(stored: str | None) -> tuple[Tenant, _T]:
            tenant = _existing(stored, name)
            return tenant, change(tenant)

        await self.get(name)
        result = await self._write(name, action, apply)
        if wait:
            await asyncio.sleep(TRUST_SECONDS)
        return result

    async def _write(
        self, name: str, action: str, make: Callable[[str | None], tuple[Tenant, _T]]
    ) -> _T:
        while True:
            async with self._redis.pipeline() as transaction:
                with contextlib.suppress(WatchError):
                    await transaction.watch(ACCOUNT + name)
                    stored = await transaction.get(ACCOUNT + name)
                    tenant, result = make(stored)
                    rejections = await transaction.hkeys("lorafleet:rejections")
                    transaction.multi()
                    write_account(transaction, tenant)
                    if tenant.deleted:
                        transaction.srem("lorafleet:tenants", tenant.id)
                        transaction.sadd("lorafleet:purging", tenant.id)
                        if own := [field for field in rejections if field.startswith(f"{name}:")]:
                            transaction.hdel("lorafleet:rejections", *own)
                    facts = _difference(Tenant.decode(stored, name), tenant)
                    audit(transaction, tenant.id, AuditedAction(ADMIN, action), facts)
                    await transaction.execute()
                    return result


def write_account(transaction: Any, tenant: Tenant) -> None:
    publish(transaction, ACCOUNT + tenant.name, msgspec.json.encode(tenant))
    if tenant.deleted:
        transaction.zrem("lorafleet:accounts", tenant.name)
    else:
        transaction.zadd("lorafleet:accounts", {tenant.name: 0})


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
