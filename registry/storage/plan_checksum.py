"""A stored plan begins with a checksum over itself and the text settings beside it.

A damaged plan could still be valid JSON. The packed weights have checksums of their own.
"""

from pathlib import Path

import xxhash

from lorafleet.registry.adapter.tokenizer_files import TEXT
from lorafleet.registry.planning.plan import PLAN

_OPENING = b'{"seal":"'
_END = len(_OPENING) + len('",') + 32


def seal(folder: Path) -> None:
    """Writes the checksum into the plan in `folder`, as its first field."""
    text = (folder / TEXT).read_bytes() if (folder / TEXT).exists() else b""
    (folder / PLAN).write_bytes(_sealed((folder / PLAN).read_bytes()[1:], text))


def is_intact(plan: bytes, text: bytes) -> bool:
    """Says whether a stored plan matches its checksum. An old plan that has none passes."""
    return plan.startswith(b'{"digest":') or plan == _sealed(plan[_END:], text)


def _sealed(fields: bytes, text: bytes) -> bytes:
    return b'%s%s",%s' % (_OPENING, xxhash.xxh3_128_hexdigest(fields + text).encode(), fields)
