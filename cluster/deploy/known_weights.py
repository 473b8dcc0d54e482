"""Keeps the base's checksums in Redis, so that only the first start on some files hashes them.

Stages check what they load against the checksums, so a stale entry cannot go unnoticed.
"""

import logging

import msgspec

from lorafleet.cluster.config.blueprint import Blueprint
from lorafleet.cluster.deploy import startup_progress
from lorafleet.registry.models.checksums import Checksums
from lorafleet.registry.models.weights import WEIGHT_FILES
from lorafleet.registry.storage import redis_keys
from lorafleet.registry.storage.redis_client import connect_blocking

log = logging.getLogger(__name__)
_KEEP_SECONDS = 90 * 24 * 3600  # after the last start that used them


def recall_or_hash(blueprint: Blueprint) -> None:
    """Downloads the weights if they are missing, and gives the blueprint's base its checksums."""
    base, model = blueprint.deployment.base, blueprint.settings.model
    if blueprint.deployment.random_weights:
        return
    key = redis_keys.CHECKSUMS + base.stamp  # taken first, so that a change meanwhile is noticed
    with connect_blocking(blueprint.redis_url, retries=1) as redis:
        kept = redis.get(key)
        known = msgspec.json.decode(kept, type=Checksums) if kept else None
        if known and known.weights.keys() == base.shapes.keys():
            log.info("The weights of %s are as an earlier start hashed them.", model)
            base.files.folder(WEIGHT_FILES)  # once for all the stages that share this cache
            base.checksums = known
        else:
            log.info("Reading the weights of %s.", model)
            with startup_progress.hashing_bar(blueprint):
                known = base.hash_all()
        redis.set(key, msgspec.json.encode(known), ex=_KEEP_SECONDS)


def forget(blueprint: Blueprint) -> None:
    """Has the next start hash the weights again, since a stage has found others."""
    with connect_blocking(blueprint.redis_url) as redis:
        redis.delete(redis_keys.CHECKSUMS + blueprint.deployment.base.stamp)
