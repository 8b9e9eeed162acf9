"""`alerts` and `findings`."""

from argparse import ArgumentParser, Namespace

from burstlane.cli.output import plain, print_json, print_table
from burstlane.client import InputError
from burstlane.client._api import Api
from burstlane.model.api.books import AlertView, DeliveryView, FindingView
from burstlane.model.limits import MAX_PAGE


def alerts_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("what", nargs="?", choices=["test"], help="send a test to every channel")
    parser.add_argument("--limit", type=int, default=100, help="how many of the newest")


def alerts(args: Namespace) -> int | None:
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
            ((it["at"], it["kind"], it["team"], _states(it), it["message"]) for it in found),
        )
        failures = {it["channel"]: it for alert in found for it in alert["deliveries"]}
        for it in (it for it in failures.values() if it["error"]):
            print(plain(f"{it['channel']}, try {it['tries']}: {it['error']}."))
    return None


def _states(alert: AlertView) -> str | None:
    return ", ".join(f"{it['channel']} {it['state']}" for it in alert["deliveries"]) or None


def _test_channels(args: Namespace) -> int:
    tried: list[DeliveryView] = Api().post("/alerts/test")
    if args.json:
        print_json(tried)
    else:
        print_table(("CHANNEL", "RESULT"), ((it["channel"], it["error"] or "sent") for it in tried))
    return int(any(it["error"] for it in tried))


def findings_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--team", help="only this team's")


def findings(args: Namespace) -> None:
    found: list[FindingView] = Api().get("/findings", team=args.team)
    if args.json:
        return print_json(found)
    paragraphs = [
        f"{it['kind']}: {plain(it['message'])}\n  To do: {plain(it['action'])}" for it in found
    ]
    return print(
        "\n\n".join(paragraphs) or "No findings. Those about pools need a week of history."
    )
