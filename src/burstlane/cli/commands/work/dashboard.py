"""The `dashboard` command opens the dashboard in a browser."""

import os
import sys
import webbrowser
from argparse import ArgumentParser, Namespace
from urllib.parse import urlencode

from burstlane.cli.embedded import connect_or_start
from burstlane.cli.output import note, print_json
from burstlane.client import Client
from burstlane.client._api import Api


def dashboard_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", metavar="NAME", help="open the page of the workload with this name or id"
    )
    parser.add_argument(
        "--no-browser", action="store_true", help="print the link without opening it"
    )


def dashboard(args: Namespace) -> None:
    """Print a link that signs a browser in, and open it if this machine has a screen."""
    client = connect_or_start()
    url = signed_in(client, f"/workloads/{client.workload(args.name)['id']}" if args.name else "/")
    if args.json:
        return print_json({"url": url})
    print(url, flush=True)
    # With no screen, a text browser would use the link up.
    has_screen = sys.platform == "darwin" or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    )
    if args.no_browser or not (has_screen and webbrowser.open(url)):
        note("Open it within two minutes. It signs one browser in as you.")
    return None


def signed_in(client: Client, page: str = "/") -> str:
    """Return a one-time link that signs a browser in and leads to `page`."""
    return str(Api(client).post(f"/session/links?{urlencode({'next': page})}")["url"])
