"""A patch changes a name without new content: its traffic, its pin, or what it keeps."""

from dataclasses import dataclass

from msgspec import UNSET, UnsetType

from lorafleet.registry.errors import Denied, brief
from lorafleet.registry.storage.record import Record, Version

NOT_FOUND = "adapter_not_found"


def no_adapter(name: str, code: str = NOT_FOUND) -> Denied:
    return Denied(code, 404, f"There is no adapter {brief(name)}. GET /v1/models lists all.")


def no_version(name: str, version: object, record: Record, code: str, status: int) -> Denied:
    message = f"{name} has no version {brief(version)}; it has {brief([*record.versions])}."
    return Denied(code, status, message)


@dataclass(frozen=True)
class RecordPatch:
    """Holds the settings to change on a record. A field at its default changes nothing."""

    traffic: dict[int, int] | None = None  # weights by version; empty to take the name out of use
    pinned: bool | None = None
    keep_versions: int | UnsetType | None = UNSET  # None keeps all

    def apply(self, name: str, record: Record) -> None:
        """Changes `record` in place, or raises Denied."""
        if not record.versions or (self.traffic == {} and not record.traffic):
            raise no_adapter(name)
        if self.traffic is not None:
            for number in self.traffic.keys() - record.versions.keys():
                raise no_version(name, number, record, "unknown_version", 400)
            record.traffic = {n: weight for n, weight in sorted(self.traffic.items()) if weight}
        if self.pinned and not record.traffic:
            message = f"No version of {name} has traffic, so there is none to pin."
            raise Denied("no_active_version", 409, message)
        if self.pinned is not None:
            record.pinned = self.pinned
        if self.keep_versions is not UNSET:
            record.keep_versions = self.keep_versions


def roll_back(name: str, record: Record, number: int | None) -> None:
    """Gives all traffic to version `number`, by default the one before, or raises Denied."""
    if not record.versions:
        raise no_adapter(name)
    if (number := number or record.rolls_back_to) is None:
        message = (
            f"{name} has no version that had all traffic before, and was neither rolled back nor "
            f"deleted. Name the one to go to, as {name}@VERSION."
        )
        raise Denied("nothing_to_roll_back_to", 409, message)
    require_version(name, record, number)
    record.serve(number, rolling_back=True)


def require_version(name: str, record: Record, number: int) -> Version:
    if number not in record.versions:
        raise no_version(name, number, record, NOT_FOUND, 404)
    return record.versions[number]
