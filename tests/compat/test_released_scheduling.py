"""A program that puts the released parts of the scheduler together still gets its work done."""

from lorafleet.replicas.admission import Admission
from lorafleet.replicas.counters import Counters
from lorafleet.replicas.fairness import Accounts
from lorafleet.replicas.leasing import Leasing
from lorafleet.replicas.messages import AdapterRef, Load, Loaded, Request, Sampling
from lorafleet.replicas.options import Limits
from lorafleet.replicas.pages import PagePool
from lorafleet.replicas.sequence import Sequence
from lorafleet.replicas.slots import SlotTable


def test_admission_and_leasing_serve_two_tenants_through_few_slots_and_pages():
    accounts, counters, pages, slots = Accounts(), Counters(), PagePool(8), SlotTable(3, 1, 1)
    admission = Admission(Limits(64, 3, 64), pages, accounts, counters)
    leasing = Leasing(slots, accounts, admission.running, admission.preempt, 1.0)
    arrivals = {0: ("t", "abcd"), 3: ("u", "e")}
    sent, began = [], {}
    for now in range(400):
        tenant, keys = arrivals.get(now, ("", ""))
        for key in keys:
            request = Request(key, tenant, [7] * 20, Sampling(30), AdapterRef(key, (1,)))
            sent.append(Sequence(request, accounts.open(tenant, 1.0), now))
            accounts.enqueue(sent[-1])
            leasing.stale = True
        leasing.review(now)
        orders, slots.orders = slots.orders, []
        for load in (order for order in orders if isinstance(order, Load)):
            slots.confirm(Loaded(load.slot, 0, 1))
        if admission.grow(False):
            admission.admit(now)
        for s in [s for s in admission.running if s.scheduled < 16 * len(s.pages)]:
            assert s.started and s.loaded and s.slot.key == s.request.id
            began.setdefault(s.request.id, now)
            assert s.next_chunk(s.unscheduled(False)).sample.index == s.generated
            s.in_flight = s.pending = 0
            s.tokens.append(9)
            if s.generated == 30:
                s.done = True
                admission.leave(s)
                leasing.release(s)
    assert [(s.done, s.generated) for s in sent] == [(True, 30)] * 5
    assert began["e"] == 3 and (counters.preemptions, counters.prompt_tokens) == (1, 100)
    assert (pages.free, accounts.waiting) == (pages.capacity, 0)
    assert all(slot.idle for slot in slots.slots)
