"""The `token` and `secret` commands manage API tokens and teams' secrets."""

import re
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from burstlane.cli.embedded import connect_or_start
from burstlane.cli.output import note, plain, print_json, print_table
from burstlane.client import InputError
from burstlane.client._api import Api, segment
from burstlane.model.api.access import describe_calls
from burstlane.model.roles import COMPONENTS, EVERY_TEAM, ROLES, allows, describe_roles
from burstlane.model.units import parse_duration
from burstlane.model.wire.gateway import token_digest

_MAX_READ_BYTES = 200_000  # The server states the limit.
_TEAM_HELP = "`*` is every team; an admin of just one team may leave it out"


def token_arguments(parser: ArgumentParser) -> None:
    action = _actions(parser)
    add = action("create", "make a token, and show it this once").add_argument
    add("name", metavar="NAME", help="a name that says what the token is for")
    add(
        "--team",
        action="append",
        help=f"a team that it has the role in; may be repeated; {_TEAM_HELP}",
    )
    add("--role", choices=ROLES, help="its role in those teams (default: member)")
    add(
        "--for",
        dest="component",
        choices=COMPONENTS,
        help="make it for one of burstlane's own programs, in place of --team and --role",
    )
    add(
        "--calls",
        action="append",
        metavar="SERVICE",
        help="make a calling key, which can only call this service of the team; may be repeated",
    )
    add("--rate", metavar="N/UNIT", help="with --calls: the most requests, such as 600/m or 10/s")
    add(
        "--expires",
        metavar="DURATION",
        default="90d",
        help="how long it lasts, at most 366d (default: 90d)",
    )
    action("list", "list the tokens and sign-ins that you may revoke")
    add = action("revoke", "end a token at once").add_argument
    add(
        "token",
        metavar="ID|NAME|TOKEN",
        help="the token's id or name, or the token itself; a person's name ends all their sign-ins",
    )


def token(args: Namespace) -> None:
    """Create, list or revoke tokens."""
    if args.action == "create":
        return _create_token(args)
    if args.action == "list":
        found = Api().get("/tokens")
    else:
        # Whoever finds a token has only the token, which should stay out of URLs and logs.
        whole = re.fullmatch(r"blt_[A-Za-z0-9_-]{43}", args.token)
        found = Api().delete(f"/tokens/{token_digest(whole[0]) if whole else segment(args.token)}")
    if args.json:
        return print_json(found)
    if args.action == "revoke":
        return print(
            "\n".join(plain(f"Revoked {revoked['name']} ({revoked['id']}).") for revoked in found)
        )
    if not found:
        return print("There are none. `burstlane token create NAME` makes one.")
    return print_table(
        ("ID", "NAME", "KIND", "ALLOWS", "MADE BY", "EXPIRES"),
        (
            (
                entry["id"],
                entry["name"],
                entry["kind"],
                _allowed(entry),
                entry["created_by"],
                _when(entry["expires"]),
            )
            for entry in found
        ),
    )


def _create_token(args: Namespace) -> None:
    """Create a token and print it. The server keeps only its digest."""
    lifetime_s = parse_duration(args.expires)
    if lifetime_s < 1:
        raise InputError("Every token expires. Give --expires a duration from 1s to 366d.")
    if args.component and (args.team or args.role):
        raise InputError(f"A token for the {args.component} has no team or role. Leave them out.")
    if args.calls and (args.component or args.role or len(args.team or ()) > 1):
        raise InputError("A calling key is for one team, and has no --role or --for.")
    if args.rate and not args.calls:
        raise InputError("--rate is for a calling key. Name its services with --calls.")
    per_minute = _per_minute(args.rate) if args.rate else None
    api = Api(connect_or_start())
    teams = [] if args.component else args.team or [_only_team(api)]
    request = {"name": args.name, "component": args.component, "lifetime_s": lifetime_s}
    if args.calls:
        services = [name for given in args.calls for name in given.split(",")]
        request["calls"] = {"team": teams[0], "services": services, "per_minute": per_minute}
    else:
        request["roles"] = dict.fromkeys(teams, args.role or "member")
    made = api.post("/tokens", request)
    if args.json:
        return print_json(made)
    print(made["token"])
    until = _when(made["expires"])
    return note(f"Token {made['id']}: {_allowed(made)}, until {until}. It is not shown again.")


def _per_minute(rate: str) -> float:
    if not (found := re.fullmatch(r"([1-9][0-9]{0,6})/(s|m|min|h)", rate.strip())):
        raise InputError(f"{rate[:40]!r} is not a rate. Write it like 10/s, 600/m or 1000/h.")
    return int(found[1]) * 60 / parse_duration(f"1{found[2][0]}")


def secret_arguments(parser: ArgumentParser) -> None:
    action = _actions(parser)
    for name, summary in (
        ("set", "store a secret, whose value is read from standard input"),
        ("delete", "delete a secret"),
    ):
        add = action(name, summary).add_argument
        add("name", metavar="NAME", help="the secret's name, which workloads list in `secrets`")
        add("--team", help=f"the team that owns the secret; {_TEAM_HELP}")
    action("list", "list the secrets' names")
    action("rekey", "encrypt all secrets again with the first of the server's keys")


def secret(args: Namespace) -> None:
    """Set, list, delete or re-encrypt secrets."""
    api = Api(connect_or_start())
    if args.action == "list":
        return _list_secrets(api.get("/secrets"), args.json)
    if args.action == "rekey":
        reply = api.post("/secrets/rekey")
        return print_json(reply) if args.json else print(f"Sealed {reply['resealed']} anew.")
    team = args.team or _only_team(api)
    path = f"/secrets/{segment(team)}/{segment(args.name)}"
    reply = api.put(path, {"value": _value()}) if args.action == "set" else api.delete(path)
    did = "Set" if args.action == "set" else "Deleted"
    whom = "every team" if team == EVERY_TEAM else f"team {team}"
    return print_json(reply) if args.json else print(f"{did} {args.name} for {whom}.")


def _list_secrets(found: list[dict[str, str]], as_json: bool) -> None:
    if as_json:
        return print_json(found)
    if not found:
        return print("There are none. `burstlane secret set NAME` stores one.")
    rows = ((entry["team"], entry["name"], entry["set_by"], _when(entry["set"])) for entry in found)
    return print_table(("TEAM", "NAME", "SET BY", "SET"), rows)


def _value() -> str:
    """Read a secret from standard input. An argument would show in the shell's history and `ps`."""
    if sys.stdin.isatty():
        import getpass

        return getpass.getpass("Value: ")
    try:
        text = sys.stdin.buffer.read(_MAX_READ_BYTES).decode()
    except UnicodeDecodeError:
        raise InputError(
            "The value is not UTF-8 text, or is too long. Store it as base64."
        ) from None
    return text[:-1].removesuffix("\r") if text.endswith("\n") else text


def _only_team(api: Api) -> str:
    """Return the one team that the caller is an admin of, for when `--team` is left out."""
    session = api.get("/session")
    teams = [team for team in session["teams"] if allows(session["roles"], team, "admin")]
    if len(teams) > 1:
        raise InputError(f"Say which team with --team: {', '.join(teams)}, or '*' for all.")
    # With none, the server says what is lacking.
    return str(next(iter(teams or session["teams"]), EVERY_TEAM))


def _actions(parser: ArgumentParser) -> Callable[[str, str], ArgumentParser]:
    """Return a function that adds a sub-command to `parser`."""
    actions = parser.add_subparsers(dest="action", required=True)

    def add(name: str, summary: str) -> ArgumentParser:
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        action.add_argument(
            "--json", action="store_true", default=SUPPRESS, help="print the result as JSON"
        )
        return action

    return add


def _allowed(token: dict[str, Any]) -> str:
    if token.get("calls"):
        return describe_calls(token["calls"])
    return f"the {token['component']}" if token["component"] else describe_roles(token["roles"])


def _when(time: str) -> str:
    return f"{time[:19]}Z"
