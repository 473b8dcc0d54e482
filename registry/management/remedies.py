"""An owner has two remedies for a version that fails: roll back, or accept that it covers less."""

from lorafleet.registry.errors import Denied
from lorafleet.registry.management.service import Registry
from lorafleet.registry.storage import record_patch
from lorafleet.registry.storage.change_feed import AuditedAction
from lorafleet.registry.storage.record import Record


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
    registry: Registry, tenant: str, name: str, number: int, actor: str
) -> Record:
    """Notes the owner's consent to serve a version without the modules that it now loses."""

    async def change(record: Record) -> Record:
        version = record_patch.require_version(name, record, number)
        plan, _ = await registry.plan_of(tenant, version)
        if refusal := plan.verdict(registry.deployment.strict):
            message = f"{refusal} Only other flags on the server can serve {name}@{number}."
            raise Denied(refusal.code, 409, message)
        if not version.allows(plan.lost):
            version.agreed.append(plan.lost)
        return record

    deed = AuditedAction(actor, "accept_coverage")
    return await registry.catalogue.update(tenant, name, change, deed)
