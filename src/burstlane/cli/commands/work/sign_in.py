"""`login`, `logout` and `whoami` manage the user's sign-in to a shared server."""

import hashlib
import os
import secrets
import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit

from burstlane.cli.embedded import own_home
from burstlane.cli.output import note, plain, print_json
from burstlane.client import BurstlaneError, Client, InputError
from burstlane.client import _logins as logins
from burstlane.client._api import Api
from burstlane.model.roles import describe_roles

_BROWSER_WITHIN_S = 600


def login_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "url", metavar="URL", nargs="?", help="the server's URL (default: $BURSTLANE_URL)"
    )
    way = parser.add_mutually_exclusive_group().add_argument
    way(
        "--no-browser",
        action="store_true",
        help="sign in with a browser on another machine, and paste the code that it shows",
    )
    way(
        "--with-token",
        action="store_true",
        help="sign in with a token, which is read from standard input",
    )


def login(args: Namespace) -> None:
    """Get a token from the identity provider or standard input, check it, and save it."""
    urls = _urls(args.url)
    if args.with_token:
        token = _read_hidden("Token: ")
    else:
        token = _through_provider(Api(Client(",".join(urls))), paste=args.no_browser)
    session = Api(Client(",".join(urls), token)).get("/session")
    logins.keep(own_home(), urls, token)
    _print_session(session, args.json)
    if os.environ.get("BURSTLANE_TOKEN"):
        note("warning: BURSTLANE_TOKEN is set, and commands will use that instead. Unset it.")
    if not os.environ.get("BURSTLANE_URL") or _urls(None) != urls:
        note(f"For commands to go to this server: export BURSTLANE_URL={','.join(urls)}")


def logout_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "url", metavar="URL", nargs="?", help="the server's URL (default: $BURSTLANE_URL)"
    )


def logout(args: Namespace) -> None:
    """Forget the saved token, and ask the server to end it."""
    urls, home = _urls(args.url), own_home()
    token = logins.token_for(home, urls[0])
    if token:
        logins.keep(home, urls, None)
        try:
            Api(Client(",".join(urls), token)).delete("/session")
        except BurstlaneError as error:
            note(f"warning: it is forgotten here, but the server did not end it: {error}")
    if args.json:
        return print_json({"signed_out": bool(token)})
    return print("Signed out." if token else "You were not signed in there.")


def whoami_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--link", action="store_true", help="print a link that signs a browser in")


def whoami(args: Namespace) -> None:
    if not args.link:
        return _print_session(Api().get("/session"), args.json)
    link = Api().post("/session/links?next=/v1/session")
    return print_json(link) if args.json else print(link["url"])


def _print_session(session: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json({key: session[key] for key in ("actor", "roles", "expires")})
    until = f", until {session['expires'][:19]}Z" if session["expires"] else ""
    return print(plain(f"You are {session['actor']}: {describe_roles(session['roles'])}{until}."))


def _urls(given: str | None) -> list[str]:
    named = given or os.environ.get("BURSTLANE_URL")
    if not named:
        raise InputError(
            "Name the server's URL, or set BURSTLANE_URL. The embedded server needs no sign-in."
        )
    return [url.strip().rstrip("/") for url in named.split(",")]


def _read_hidden(prompt: str) -> str:
    import getpass

    answer = ""
    with suppress(EOFError):
        answer = getpass.getpass(prompt) if sys.stdin.isatty() else sys.stdin.readline(2000)
    if not answer.strip():
        raise InputError("Nothing was entered, so you are not signed in.")
    return answer.strip()


def _through_provider(api: Api, *, paste: bool) -> str:
    """Sign in through the identity provider, and return the server's token.

    The browser ends up with a code, which is of use only with this process's verifier.
    """
    start = api.get("/sign-in")["oidc"]
    if start is None:
        raise InputError(
            "This server has no `oidc` in its config. Ask an admin for a token, and run "
            "`burstlane login --with-token`."
        )
    if urlsplit(start).scheme not in ("http", "https") or not start.isprintable():
        raise BurstlaneError("The server's answer is not a web address. Check the URL.")
    verifier = secrets.token_urlsafe(32)
    start += "?" + urlencode({"challenge": hashlib.sha256(verifier.encode()).hexdigest()})
    if paste or _is_remote():
        note(f"Open this in a browser:\n{start}")
        code = _read_hidden("Paste the code that it shows: ")
    else:
        code = _code_from_browser(start)
    return str(api.post("/sign-in/token", {"code": code, "verifier": verifier})["token"])


def _is_remote() -> bool:
    """Return whether this is an SSH session, whose user's browser can't reach our loopback."""
    return "SSH_CONNECTION" in os.environ and "BROWSER" not in os.environ


def _code_from_browser(start: str) -> str:
    """Open `start` in a browser, and wait on loopback for the code that it brings back."""
    import threading
    import webbrowser
    from http.server import BaseHTTPRequestHandler, HTTPServer

    codes: list[str] = []

    class Landing(BaseHTTPRequestHandler):
        """This handler takes the code from the browser's last redirect."""

        timeout = 2  # Browsers open spare connections, and say nothing on them.

        def do_GET(self) -> None:
            codes.extend(parse_qs(urlsplit(self.path).query).get("code", []))
            self.send_response(200 if codes else 404)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(b"You can close this tab, and go back to the terminal.\n")

        def log_message(self, format: str, *args: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Landing) as landing:
        url, landing.timeout = f"{start}&port={landing.server_port}", 1
        note(f"Sign in with your browser. If none opens, go to:\n{url}")
        # Some browsers' commands return only when they are closed.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        deadline = time.monotonic() + _BROWSER_WITHIN_S
        while not codes and time.monotonic() < deadline:
            landing.handle_request()
    if not codes:
        raise BurstlaneError("No browser came back in ten minutes. Try `login --no-browser`.")
    return codes[0]
