"""The catalogue holds each tenant's weight, its quota, and the hashes of its API keys."""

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
    """Returns the name in a tenant's id, which is NAME or NAME~GENERATION."""
    return tenant_id.partition("~")[0]


def hash_secret(secret: str) -> str:
    """Hashes an API key's secret. With 256 random bits, it needs no slow or salted hash."""
    return hashlib.sha256(secret.encode()).hexdigest()


class Quota(msgspec.Struct, omit_defaults=True, frozen=True):
    """A quota holds a tenant's limits. None is no limit."""

    adapters: int | None = None
    bytes: int | None = None
    concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
    pinned: int | None = None


class ApiKey(msgspec.Struct, frozen=True):
    """An API key is kept as the hash of its secret, with an id that is safe to show."""

    id: str
    hash: str
    scope: Scope
    label: str
    created: int


class Pause(msgspec.Struct, frozen=True):
    """A pause holds a tenant's new calls until a Unix time, and with `keep` its answers too."""

    until: float
    keep: bool


class Tenant(msgspec.Struct):
    """A tenant owns adapters and API keys.

    Its entry outlives its deletion, so that the next tenant of that name gets the next generation,
    and with it another id.
    """

    name: str
    created: int = 0
    generation: int = 1
    weight: float = 1.0
    quota: Quota = Quota()
    keys: list[ApiKey] = []
    deleted: bool = False
    pause: Pause | None = None
    aborts: int = 0  # each time that this grows, its running calls end
    cache_epoch: int = 0  # likewise, its cached prefixes are left unused

    @classmethod
    def decode(cls, stored: str | None, name: str) -> "Tenant":
        return msgspec.json.decode(stored, type=cls) if stored else cls(name)

    @classmethod
    def of_id(cls, tenant_id: str) -> "Tenant":
        """Returns a tenant with this id, and with no API keys or limits."""
        name, _, generation = tenant_id.partition("~")
        return cls(name, generation=int(generation or 1))

    @property
    def id(self) -> str:
        """Returns the id under which its adapters, caches, usage and audit trail are filed."""
        return self.name if self.generation == 1 else f"{self.name}~{self.generation}"

    def issue(self, scope: Scope, label: str = "") -> tuple[ApiKey, str]:
        """Adds an API key. Its secret is returned, and kept nowhere."""
        secret = SECRET_PREFIX + secrets.token_urlsafe(32)
        key_id = KEY_ID_PREFIX + secrets.token_hex(6)
        self.keys.append(ApiKey(key_id, hash_secret(secret), scope, label, int(time.time())))
        return self.keys[-1], secret
