"""A record is a name's entry in the catalogue: its versions, and which get the traffic."""

import re

import msgspec

_PART = r"[A-Za-z0-9][A-Za-z0-9._-]*"
_NAME = re.compile(rf"{_PART}(/{_PART})*")
PAST_DIGESTS_KEPT = 8  # in a record; the catalogue moves earlier ones to a Redis key of their own
NAME_RULE = (
    "A name is 1 to 128 letters, digits, '.', '_', '-' and '/', and each part between slashes "
    "starts with a letter or digit."
)


def is_name(text: str) -> bool:
    return len(text) <= 128 and _NAME.fullmatch(text) is not None


class Version(msgspec.Struct, omit_defaults=True):
    """A version is one upload under a name. Its digest names its files in the store."""

    digest: str
    created: int
    upload_bytes: int
    # Each set of lost modules that the owner has agreed to, one for each deployment.
    agreed: list[list[str]]
    # When its files were last written, in microseconds. A plan read before then may be stale.
    stored: int = 0
    metadata_bytes: int = 0  # its metadata is kept apart, since every call reads the record
    # What it was mixed from. A plan cannot keep that, since all copies of the content share it.
    mix: dict[str, float] = {}

    def allows(self, lost: list[str]) -> bool:
        """Says whether the owner has agreed to serve this version without the modules in `lost`."""
        return any(set(lost) <= set(modules) for modules in self.agreed)


class Record(msgspec.Struct, omit_defaults=True):
    """A record holds a name's versions, and each one's weight in the traffic.

    It outlives its versions, so that their numbers are never used again, unless it is forgotten.
    """

    last_version: int = 0
    versions: dict[int, Version] = {}
    traffic: dict[int, int] = {}
    past_digests: list[str] = []  # of deleted versions; see `Catalogue.has_had`
    pinned: bool = False  # holds for the current version
    keep_versions: int | None = None
    # The versions that have had all traffic and were not rolled back, the latest last. It is None
    # as the first release stored it, until `recover_history` fills it in.
    served: list[int] | None = None

    @classmethod
    def decode(cls, stored: str | None) -> "Record":
        return msgspec.json.decode(stored, type=cls) if stored else cls()

    @property
    def upload_bytes(self) -> int:
        return sum(version.upload_bytes for version in self.versions.values())

    @property
    def current(self) -> int | None:
        """Returns the number of the version with the most traffic."""
        return max(self.traffic, key=self.traffic.__getitem__, default=None)

    @property
    def default_version(self) -> int:
        """Returns the version that the bare name shows: the current one, or else the newest."""
        return self.current or max(self.versions)

    @property
    def rolls_back_to(self) -> int | None:
        """Returns the version that had all traffic before today's canary, or today's version."""
        served = self.served or []
        earlier = served if len(self.traffic) > 1 else served[:-1]
        return earlier[-1] if earlier and self.traffic else None

    @property
    def surplus(self) -> list[int]:
        """Returns the versions that are too old for `keep_versions`, and have no traffic."""
        older = sorted(self.versions)[: -self.keep_versions] if self.keep_versions else []
        return [number for number in older if number not in self.traffic]

    def serve(self, number: int, rolling_back: bool = False) -> None:
        """Gives a version all traffic, and notes that in `served`.

        A rollback strikes out the versions that it passes, so that no later one returns to them.
        """
        served = self.served or []
        if rolling_back:
            served = served[: served.index(number) if number in served else -1]
        self.served = [*(n for n in served if n != number), number]
        if self.traffic.keys() != {number}:
            self.traffic = {number: 100}

    def note_traffic(self) -> None:
        """Brings `served` into line with the traffic, and with the versions that are left."""
        if len(self.traffic) == 1:
            self.serve(next(iter(self.traffic)))
        self.served = [number for number in self.served or () if number in self.versions]

    def find(self, digest: str) -> int | None:
        return next((n for n, version in self.versions.items() if version.digest == digest), None)

    def add(self, version: Version) -> int:
        self.last_version += 1
        self.versions[self.last_version] = version
        return self.last_version

    def remove(self, number: int) -> None:
        digest = self.versions.pop(number).digest
        self.traffic.pop(number, None)
        if digest not in self.past_digests[-PAST_DIGESTS_KEPT:]:
            self.past_digests.append(digest)

    def forget(self) -> None:
        """Makes it the record of a name that has never been used, which is not stored."""
        for field in self.__struct_fields__:
            setattr(self, field, getattr(Record(), field))

    def tidy(self) -> None:
        """Ends every change: prunes to `keep_versions`, and clears settings that have no object.

        Pruning spares the newest versions, and any that has traffic. It adds to `past_digests` only
        while that has room, so that a name which is pushed to all day leaves nothing behind.
        """
        if self.keep_versions:
            room = max(len(self.past_digests), PAST_DIGESTS_KEPT)
            for number in self.surplus:
                self.remove(number)
            del self.past_digests[room:]
        self.note_traffic()
        if not self.traffic:
            self.pinned = False
        if not self.versions:
            self.keep_versions = None
