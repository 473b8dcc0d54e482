"""`lorafleet replan --dry-run` lists what a start with new flags would do to stored adapters."""

from collections.abc import Sequence

from rich.text import Text

from lorafleet.cluster.commands.output import answer, table
from lorafleet.cluster.config.flags import add_serve_flags, command_parser, serve_settings
from lorafleet.registry.errors import SetupError


def main(argv: Sequence[str]) -> int:
    parser = command_parser(
        "replan",
        "Lists the stored adapters that new flags would affect. Give it the flags that serve is "
        "to have. It changes nothing, and the server may be running.",
    )
    parser.add_argument("--dry-run", action="store_true", help="Required")
    parser.add_argument("--json", action="store_true", help="Print JSON, and nothing else")
    parser.add_argument(
        "--exit-code", action="store_true", help="Exit with 1 if a version would not be served"
    )
    add_serve_flags(parser)
    arguments = parser.parse_args(argv)
    if not arguments.dry_run:
        raise SetupError("Give --dry-run. It is serve that plans again, when its flags are new.")
    settings = serve_settings(arguments)

    from lorafleet.cluster.commands.replan_preview import forecast

    rows = forecast(settings)
    affected = [row for row in rows if row["effect"] != "none"]
    barred = [row for row in affected if row["effect"] == "refused"]
    listed = table(
        ("tenant", "adapter", "traffic", "effect", "why"),
        (
            (
                row["tenant"],
                f"{row['name']}@{row['version']}",
                "yes" if row["active"] else "no",
                f"{row['effect']}: {row['code']}",
                row["message"],
            )
            for row in affected
        ),
        "No stored adapter would be affected.",
    )
    summary = (
        f"\nOf {len(rows)} stored versions, {len(barred)} would not be served "
        f"({sum(row['active'] for row in barred)} of them with traffic), and "
        f"{len(affected) - len(barred)} would answer differently."
    )
    answer(arguments, {"versions": len(rows), "data": affected}, listed, Text(summary, "bold"))
    return 1 if barred and arguments.exit_code else 0
