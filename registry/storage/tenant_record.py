"""A tenant as the catalogue holds it: its weight, its quota, and the hashes of its keys."""

import hashlib
import secrets
import time
from typing import Literal

import msgspec

DEFAULT_TENANT = "default"
TENANT_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
SECRET_PREFIX = "lf-"
KEY_ID_PREFIX = "key-"

Scope = Literal["generate", "manage"]


def name_of(tenant_id: str) -> str:
    return tenant_id.partition("~")[0]


def hash_secret(secret: str) -> str:
    """A secret has 256 random bits, so a slow or salted hash would add nothing."""
    return hashlib.sha256(secret.encode()).hexdigest()


class Quota(msgspec.Struct, omit_defaults=True, frozen=True):
    """None is no limit."""

    adapters: int | None = None
    bytes: int | None = None
    concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
    pinned: int | None = None


class ApiKey(msgspec.Struct, frozen=True):
    id: str
    hash: str
    scope: Scope
    label: str
    created: int


class Tenant(msgspec.Struct):
    """It outlives its deletion, so that the next tenant of that name gets another id."""

    name: str
    created: int = 0
    generation: int = 1
    weight: float = 1.0
    quota: Quota = Quota()
    keys: list[ApiKey] = []
    deleted: bool = False

    @classmethod
    def decode(cls, stored: str | None, name: str) -> "Tenant":
        return msgspec.json.decode(stored, type=cls) if stored else cls(name)

    @property
    def id(self) -> str:
        """What adapters, caches, usage and the audit trail are filed under."""
        return self.name if self.generation == 1 else f"{self.name}~{self.generation}"

    def issue(self, scope: Scope, label: str = "") -> tuple[ApiKey, str]:
        """Adds a key. Its secret is returned, and kept nowhere."""
        secret = SECRET_PREFIX + secrets.token_urlsafe(32)
        key_id = KEY_ID_PREFIX + secrets.token_hex(6)
        self.keys.append(ApiKey(key_id, hash_secret(secret), scope, label, int(time.time())))
        return self.keys[-1], secret
