"""`alerts` lists the alerts that were raised, and `findings` shows what wastes money."""

from argparse import ArgumentParser, Namespace

from burstlane.cli.output import plain, print_json, print_table
from burstlane.client import InputError
from burstlane.client._api import Api
from burstlane.model.api.books import AlertView, DeliveryView, FindingView
from burstlane.model.limits import MAX_PAGE


def alerts_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "what", nargs="?", choices=["test"], help="`test` sends a test alert to every channel"
    )
    parser.add_argument(
        "--limit", type=int, default=100, help="show this many of the newest alerts (default: 100)"
    )


def alerts(args: Namespace) -> int | None:
    """List the newest alerts with each channel's failure, or send a test to every channel."""
    if args.what == "test":
        return _test_channels(args)
    if not 1 <= args.limit <= MAX_PAGE:
        raise InputError(f"--limit is from 1 to {MAX_PAGE}. The audit log has every alert.")
    found: list[AlertView] = Api().get("/alerts", limit=args.limit)
    if args.json:
        print_json(found)
    elif not found:
        print("No alert has been raised.")
    else:
        print_table(
            ("TIME", "KIND", "TEAM", "DELIVERY", "WHAT"),
            (
                (alert["at"], alert["kind"], alert["team"], _states(alert), alert["message"])
                for alert in found
            ),
        )
        failures = {
            delivery["channel"]: delivery for alert in found for delivery in alert["deliveries"]
        }
        for delivery in (delivery for delivery in failures.values() if delivery["error"]):
            print(plain(f"{delivery['channel']}, try {delivery['tries']}: {delivery['error']}."))
    return None


def _states(alert: AlertView) -> str | None:
    return (
        ", ".join(f"{delivery['channel']} {delivery['state']}" for delivery in alert["deliveries"])
        or None
    )


def _test_channels(args: Namespace) -> int:
    tried: list[DeliveryView] = Api().post("/alerts/test")
    if args.json:
        print_json(tried)
    else:
        print_table(
            ("CHANNEL", "RESULT"),
            ((delivery["channel"], delivery["error"] or "sent") for delivery in tried),
        )
    return int(any(delivery["error"] for delivery in tried))


def findings_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--team", help="show only this team's findings")


def findings(args: Namespace) -> None:
    found: list[FindingView] = Api().get("/findings", team=args.team)
    if args.json:
        return print_json(found)
    paragraphs = [
        f"{finding['kind']}: {plain(finding['message'])}\n  To do: {plain(finding['action'])}"
        for finding in found
    ]
    return print(
        "\n\n".join(paragraphs) or "No findings. Those about pools need a week of history."
    )
