"""These limits bound what one adapter may cost the server.

Each is well above what real adapters need. docs/adapters.md states them for users.
"""

MIB = 1 << 20
GIB = 1 << 30

UPLOAD_BYTES = 16 * GIB
UNPACKED_BYTES = 32 * GIB
FILES = 10_000
SHARDS = 256  # of an adapter's weights, which are all open at once
TENSORS = 200_000
KEY_LENGTH = 512
CONFIG_BYTES = MIB
CONFIG_DEPTH = 16
TOKENIZER_BYTES = 64 * MIB
ADDED_TOKEN_LENGTH = 256  # a reply repeats it for each use, so its size multiplies
PATTERN_SECONDS = 5.0  # for all of a config's regular expressions together
PATTERN_LENGTH = 65_536
PREFIX_TOKENS = 16  # that an adapter's tokenizer may put before every prompt
LABELS = 1024  # of a classifier
LABEL_LENGTH = 256
TRIGGER_TOKENS = 256  # of an activated LoRA
MIXED = 8  # versions in a mix

TEMPLATE_BYTES = 256 << 10
TEMPLATE_SECONDS = 2.0
TEMPLATE_MEMORY = 512 * MIB
TEMPLATE_GROWTH = MIB  # characters that a template may add to four times its input

FETCH_SECONDS = 1800.0
FETCH_MEMORY = 4 * GIB
READ_SECONDS = 120.0
READ_SECONDS_PER_GIB = 60.0  # of the adapter and of the base, which DoRA reads whole

# While it is unpacked, an upload may take this many times its tenant's `bytes` quota on disk, and
# the slack: an archive lies beside its content, and may hold files that are not stored.
UPLOAD_ROOM_FACTOR = 3
UPLOAD_ROOM_SLACK = 64 * MIB
DISK_FLOOR = GIB  # never taken by uploads: Redis stops when it cannot append to its log

# More trainable tokens than this take a slot of the kind that holds whole saved modules.
TOKEN_ROWS = 256
