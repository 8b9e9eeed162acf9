"""`token` and `secret`."""

import re
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from burstlane.cli.embedded import connect_or_start
from burstlane.cli.output import note, plain, print_json, print_table
from burstlane.client import InputError
from burstlane.client._api import Api, segment
from burstlane.model.roles import COMPONENTS, EVERY_TEAM, ROLES, allows, describe_roles
from burstlane.model.units import parse_duration
from burstlane.model.wire.gateway import token_digest

_MAX_READ_BYTES = 200_000  # The server states the limit.
_TEAM_HELP = "`*` is every team; may be left out by an admin of just one"


def token_arguments(parser: ArgumentParser) -> None:
    action = _actions(parser)
    add = action("create", "make a token, and show it this once").add_argument
    add("name", metavar="NAME", help="what it is for")
    add("--team", action="append", help=f"may be repeated; {_TEAM_HELP}")
    add("--role", choices=ROLES, help="by default member")
    add("--for", dest="component", choices=COMPONENTS, help="in place of teams and a role")
    add("--expires", metavar="DURATION", default="90d", help="by default 90d, at most 366d")
    action("list", "list the tokens and sign-ins that you may revoke")
    add = action("revoke", "end a token at once").add_argument
    add("token", metavar="ID|NAME|TOKEN", help="a person's name ends all their sign-ins")


def token(args: Namespace) -> None:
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
        return print("\n".join(plain(f"Revoked {it['name']} ({it['id']}).") for it in found))
    if not found:
        return print("There are none. `burstlane token create NAME` makes one.")
    return print_table(
        ("ID", "NAME", "KIND", "ALLOWS", "MADE BY", "EXPIRES"),
        (
            (it["id"], it["name"], it["kind"], _allowed(it), it["created_by"], _when(it["expires"]))
            for it in found
        ),
    )


def _create_token(args: Namespace) -> None:
    lifetime_s = parse_duration(args.expires)
    if lifetime_s < 1:
        raise InputError("Every token expires. Give --expires a duration from 1s to 366d.")
    if args.component and (args.team or args.role):
        raise InputError(f"A token for the {args.component} has no team or role. Leave them out.")
    api = Api(connect_or_start())
    teams = [] if args.component else args.team or [_only_team(api)]
    wish = {"name": args.name, "component": args.component, "lifetime_s": lifetime_s}
    made = api.post("/tokens", wish | {"roles": dict.fromkeys(teams, args.role or "member")})
    if args.json:
        return print_json(made)
    print(made["token"])
    until = _when(made["expires"])
    return note(f"Token {made['id']}: {_allowed(made)}, until {until}. It is not shown again.")


def secret_arguments(parser: ArgumentParser) -> None:
    action = _actions(parser)
    for name, summary in (("set", "read its value from standard input"), ("delete", "forget it")):
        add = action(name, summary).add_argument
        add("name", metavar="NAME", help="the variable that workloads ask for")
        add("--team", help=_TEAM_HELP)
    action("list", "list their names")
    action("rekey", "seal them all with the server's first key")


def secret(args: Namespace) -> None:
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
    rows = ((it["team"], it["name"], it["set_by"], _when(it["set"])) for it in found)
    return print_table(("TEAM", "NAME", "SET BY", "SET"), rows)


def _value() -> str:
    """Never from an argument, which the shell's history and `ps` would show."""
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
    session = api.get("/session")
    teams = [it for it in session["teams"] if allows(session["roles"], it, "admin")]
    if len(teams) > 1:
        raise InputError(f"Say which team with --team: {', '.join(teams)}, or '*' for all.")
    # With none, the server says what is lacking.
    return str(next(iter(teams or session["teams"]), EVERY_TEAM))


def _actions(parser: ArgumentParser) -> Callable[[str, str], ArgumentParser]:
    actions = parser.add_subparsers(dest="action", required=True)

    def add(name: str, summary: str) -> ArgumentParser:
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        action.add_argument("--json", action="store_true", default=SUPPRESS, help="print JSON")
        return action

    return add


def _allowed(token: dict[str, Any]) -> str:
    return f"the {token['component']}" if token["component"] else describe_roles(token["roles"])


def _when(time: str) -> str:
    return f"{time[:19]}Z"
