"""An owner has two remedies for a version that fails: roll back, or accept that it covers less."""

from lorafleet.registry.errors import Denied
from lorafleet.registry.management.service import Registry
from lorafleet.registry.storage import record_patch
from lorafleet.registry.storage.change_feed import AuditedAction
from lorafleet.registry.storage.record import Record, Version


async def roll_back(
    registry: Registry, tenant: str, name: str, number: int | None, actor: str
) -> Record:
    """Gives all traffic to version `number`, by default `Record.rolls_back_to`."""

    async def change(record: Record) -> Record:
        before = record.traffic
        record_patch.roll_back(name, record, number)
        await registry.check_traffic(tenant, record, before)
        return record

    return await registry.catalogue.update(tenant, name, change, AuditedAction(actor, "rollback"))


async def accept_coverage(
    registry: Registry, tenant: str, reference: str, version: Version
) -> None:
    """Notes in `version` its owner's consent to serve it without the modules that it now loses."""
    plan, _ = await registry.plan_of(tenant, version)
    if refusal := plan.verdict(registry.deployment.strict):
        message = f"{refusal} Only other flags on the server can serve {reference}."
        raise Denied(refusal.code, 409, message)
    if not version.allows(plan.lost):
        version.agreed.append(plan.lost)
