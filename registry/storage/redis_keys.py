"""Every Redis key that lorafleet uses, with its type and its meaning.

The keys are a released format: add to them, but do not respell one. A name that ends in a colon is
a prefix, and its comment begins with what follows it. TENANT is a tenant's id, and ADAPTER is an
adapter key, TENANT/DIGEST. Times are on Redis's clock, and "zset" is a sorted set.
"""

META = "lorafleet:meta"  # hash: the catalogue's format and id, and the base's identity
CHECKSUMS = "lorafleet:checksums:"  # STAMP of the base's files, string: their Checksums, as JSON
RESTORING = "lorafleet:restoring"  # string: the checksum of the backup that is being restored
CHANGES = "lorafleet:changes"  # stream: the latest writes to RECORD and TENANT keys, for mirrors
TENANT = "lorafleet:account:"  # NAME, string: a Tenant, as JSON
TENANT_NAMES = "lorafleet:accounts"  # zset: the names of the tenants that exist
OWNERS = "lorafleet:tenants"  # set: the ids of the tenants that have had adapters
PURGING = "lorafleet:purging"  # set: the ids of deleted tenants that may still have adapters
NAMES = "lorafleet:names:"  # TENANT, zset: its adapter names that have versions
RECORD = "lorafleet:record:"  # TENANT:NAME, string: a Record, as JSON
PAST = "lorafleet:past:"  # TENANT, hash: NAME@DIGEST → 1, for preloaded and deleted versions
METADATA = "lorafleet:metadata:"  # TENANT, hash: NAME@VERSION → JSON, and "" → the size of all
BYTES = "lorafleet:bytes:"  # TENANT, string: the size of the uploads of all its versions
PINS = "lorafleet:pins"  # hash: TENANT:NAME → the ADAPTER of that name's current version
SUMMARIES = "lorafleet:summaries:"  # ADAPTER, hash: fingerprint → its plan's Summary, as JSON
VERDICT = ":verdict"  # after a fingerprint, names the field of SUMMARIES that has a StoredVerdict
REJECTIONS = "lorafleet:rejections"  # hash: a tenant's NAME:CODE → how many uploads were so refused
AUDIT = "lorafleet:audit:"  # TENANT, stream: its audit trail
USERS = "lorafleet:users:"  # ADAPTER, set: the names that have a version with this content
GARBAGE = "lorafleet:garbage"  # zset: ADAPTER → when its files may last have been needed
LEASES = "lorafleet:leases"  # zset: ADAPTER, or "*" for all → when its file lease ends
LOCK = "lorafleet:lock:"  # ADAPTER or "meta", string: there while that is written or removed
FINGERPRINTS = "lorafleet:fingerprints"  # zset: fingerprint → when a deployment last had it
COLLECTOR = "lorafleet:collector"  # string: the router that holds the lease on freeing files
PLANNER = "lorafleet:planner:"  # FINGERPRINT, string: the router that holds the lease on its plans
NOTHING = "lorafleet:nothing"  # never set: deleting it tells a primary from a replica
RUNNING = "lorafleet:running:"  # TENANT, zset: call → when it lapses, unless its router renews it
BUCKET = "lorafleet:bucket:"  # TENANT, hash: the tokens `left` of its minute's quota, `at` a time
QUOTA_BATCH = "lorafleet:settled:"  # ROUTER, string: the number of its last batch of charges
DAYS = "lorafleet:days:"  # TENANT, zset: the days, in UTC, on which it used something
USAGE = "lorafleet:usage:"  # TENANT:DAY, hash: NAME@VERSION:COUNT → number
STATS = "lorafleet:stats:"  # ADAPTER:NAME, hash: a minute of the day → its calls' counts, as JSON
STATS_BATCH = "lorafleet:stated:"  # ROUTER, string: the number of its last batch of those
USAGE_BATCH = "lorafleet:ledger:"  # ROUTER, string: the number of its last batch of usage
# The rest belong to one cluster, whose name `format` fills in, and expire.
PIPELINES = "lorafleet:live:{}:pipelines"  # zset: pipeline → when it last announced itself
FATAL = "lorafleet:live:{}:fatal"  # string: why a replica cannot start
RENDEZVOUS = "lorafleet:live:{}:rendezvous:"  # GANG:KEY, string: a torch.distributed store
WEIGHTS_READ = "lorafleet:live:{}:weights-read"  # string: how many numbers the stages have loaded
COUNTERS = "lorafleet:live:{}:meters"  # hash: row → its call counters, both as JSON
REFUSALS = "lorafleet:live:{}:refusals:"  # MINUTE, hash: TENANT ROUTE CODE → a Refused, as JSON
REFUSALS_BATCH = "router:"  # after REFUSALS; ROUTER, string: the number of its last batch of those
# These are appended to COUNTERS.
OWN_ROWS = ":adapters"  # set: the rows of the versions that have series of their own
COUNTERS_BATCH = ":router:"  # ROUTER, string: the number of its last batch of call counters
PIPELINE_COUNTERS = ":pipeline:"  # PIPELINE, zset: counter → the most that a router has shown


def record(tenant_id: str, name: str) -> str:
    return f"{RECORD}{tenant_id}:{name}"


def stats(adapter_key: str, name: str) -> str:
    return f"{STATS}{adapter_key}:{name}"
