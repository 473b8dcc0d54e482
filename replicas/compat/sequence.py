"""The attributes that a Sequence had before it had a state and a cache hold.

The table of released names puts them on the class when an old module path is imported.
"""

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.scheduling.kv_pages import root_hash
from lorafleet.replicas.scheduling.sequence import Sequence, State


def _flag(*states: State) -> property:
    def put(own: Sequence, value: bool) -> None:
        if value != (own.state in states):
            own.state = max(own.state, states[0]) if value else State.RUNNING

    return property(lambda own: own.state in states, put)


def _hashes(own: Sequence) -> list[bytes]:
    key = own.adapter.key if own.request.adapter else None
    own.cache.hashes = own.cache.hashes or [root_hash(own.request.tenant, key)]
    return own.cache.hashes


def _set_pages(own: Sequence, pages: list[int]) -> None:
    own.cache.pages, own.cache.room, own.cache.unsent = pages, len(pages) * PAGE, len(pages)


done, yielding = _flag(State.ENDING, State.ENDED), _flag(State.YIELDING)
started = property(lambda own: own.scheduled > 0 or own.lane is not None)
loaded = property(lambda own: own.slot.ready if own.slot else own.request.adapter is None)
hashes = property(_hashes)
pages = property(lambda own: own.cache.pages, _set_pages)
pages_sent = property(lambda own: len(own.cache.pages) - own.cache.unsent)
published = property(
    lambda own: own.cache.committed // PAGE,
    lambda own, count: setattr(own.cache, "committed", count * PAGE),
)
