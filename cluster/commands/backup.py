"""`lorafleet backup` and `lorafleet restore` copy a catalogue and its store, without the API."""

import asyncio
import sys
from collections.abc import Sequence

from redis import RedisError

from lorafleet.cluster.config.flags import add_flags, command_parser, given_flags
from lorafleet.cluster.config.settings import load_settings
from lorafleet.registry.errors import SetupError

_PURPOSES = {
    "backup": "Copies adapters, tenants, usage and audit trails to PLACE. The server may run.",
    "restore": "Fills an empty catalogue and store from the backup at PLACE.",
}
_EXITS = "Exits with 0, with 1 if it left damaged uploads out, and with 2 if it could not finish."


def main(argv: Sequence[str]) -> int:
    """Runs either command. Unlike other commands' `argv`, this one begins with its name."""
    command, *rest = argv
    parser = command_parser(command, _PURPOSES[command], _EXITS)
    parser.add_argument("place", metavar="PLACE", help="A folder, or an fsspec URL such as s3://…")
    add_flags(parser, ("state_dir", "redis_url", "store"))
    arguments = parser.parse_args(rest)
    settings = load_settings({"model": "-"} | given_flags(arguments), arguments.config)

    from lorafleet.cluster.config.blueprint import absolute
    from lorafleet.cluster.launch.open_state import open_state
    from lorafleet.registry.management.backup import Copied, back_up, restore
    from lorafleet.registry.storage.catalogue import Catalogue
    from lorafleet.registry.storage.store import Store

    place = Store(absolute(arguments.place))

    async def copy(redis_url: str, store: Store) -> Copied:
        try:
            catalogue = Catalogue(redis_url)
        except ValueError as error:
            raise SetupError(f"--redis-url: {error}") from error
        try:
            if command == "backup":
                return await back_up(catalogue, store, place)
            return await restore(place, catalogue, store)
        finally:
            await catalogue.close()

    try:
        with open_state(settings, create=command == "restore") as (redis_url, store):
            copied = asyncio.run(copy(redis_url, store))
    except (RedisError, OSError) as error:
        cause = "Redis" if isinstance(error, RedisError) else "A file"
        raise SetupError(f"The {command} is not finished. {cause} failed: {error}") from error
    way = "to" if command == "backup" else "from"
    uploads = f"{copied.uploads} upload{'s' * (copied.uploads != 1)}"
    print(f"Copied the catalogue and {uploads} {way} {place.location}.")
    for version in copied.damaged:
        print(f"The files of {version} are damaged. Upload it again.", file=sys.stderr)
    return 1 if copied.damaged else 0
