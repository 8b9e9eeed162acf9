"""The `gateway` command runs the proxy that passes requests on to services."""

from __future__ import annotations

import os
import re
import time
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from burstlane.cli.output import print_json
from burstlane.model.app_folder import AppFolder
from burstlane.model.countries import parse_country
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.units import parse_duration

if TYPE_CHECKING:
    from burstlane.gateway.serve import Gateway

DEFAULT_PORT = 8760
_USELESS_FOR_S = 30.0


def gateway_arguments(parser: ArgumentParser) -> None:
    """Add the flags that say where the gateway listens, and where it stands."""
    add = parser.add_argument
    add(
        "--host",
        metavar="IP",
        default="127.0.0.1",
        help="the address to listen on; any but loopback needs TLS (default: 127.0.0.1)",
    )
    add(
        "--port",
        type=int,
        default=DEFAULT_PORT,
        help=f"the port to listen on, or 0 for any free one (default: {DEFAULT_PORT})",
    )
    add("--advertise", metavar="URL", help="the URL at which callers reach this gateway")
    add("--domain", help="also serve each service at NAME.DOMAIN, with no path before its own")
    place = parser.add_mutually_exclusive_group().add_argument
    place(
        "--country", help="the country that this machine is in, which a service's tier has to allow"
    )
    place("--pool", help="in place of --country: the owned pool that this machine stands beside")
    place("--embedded", action="store_true", help=SUPPRESS)
    add("--tls-cert", type=Path, metavar="FILE", help="the certificate chain, in PEM")
    add("--tls-key", type=Path, metavar="FILE", help="the certificate's private key")
    add(
        "--plain-http",
        action="store_true",
        help="serve without TLS even on an address that is not loopback",
    )
    add(
        "--grace",
        default="60s",
        metavar="DURATION",
        help="how long replies may take to finish after SIGTERM (default: 60s)",
    )


def gateway(args: Namespace) -> None:
    from burstlane.gateway import embedded

    home = AppFolder(os.environ.get("BURSTLANE_HOME"))
    home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not args.embedded:
        return _serve(args, home)
    with embedded.claim(home):
        args.port = _free_or_any(embedded.last_port(home))
        return _serve(args, home)


def _serve(args: Namespace, home: AppFolder) -> None:
    """Check the flags, and run the gateway until it is stopped."""
    import ssl

    from burstlane.client import ServerAwayError
    from burstlane.client._api import Api
    from burstlane.gateway import embedded
    from burstlane.gateway.cache import Cache
    from burstlane.gateway.serve import GatewaySettings, serve
    from burstlane.gateway.server_sync import GatewayLocation
    from burstlane.model.wire.gateway import SYNC_PATH
    from burstlane.server.addresses import ListenFlags, listen

    if args.domain is not None and not re.fullmatch(
        r"[a-zA-Z0-9][a-zA-Z0-9.-]{0,200}", args.domain
    ):
        raise InputError(f"--domain {args.domain[:80]!r} is not a domain like models.example.com.")
    if args.pool is not None and not re.fullmatch(r"[\w.-]{1,100}", args.pool):
        raise InputError(f"--pool {args.pool[:80]!r} is not a pool's name in burstlane.yaml.")
    server = os.environ.get("BURSTLANE_URL", "")
    country = None if args.country is None else parse_country(args.country)
    # With no URL it has found the server through the home, so it is where the server is.
    place = GatewayLocation(country, args.pool, embedded=not (server or country or args.pool))
    grace_s = parse_duration(args.grace)
    names = ("host", "port", "advertise", "tls_cert", "tls_key", "plain_http")
    listener, address = listen(ListenFlags(**{name: getattr(args, name) for name in names}))
    url, port, tls = address.advertised or address.own_url, listener.getsockname()[1], None
    if args.tls_cert:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(args.tls_cert, args.tls_key)
        tls.set_alpn_protocols(["http/1.1"])

    def started(running: Gateway) -> None:
        problem = running.syncer.problem
        if isinstance(problem, BurstlaneError) and not isinstance(problem, ServerAwayError):
            raise problem  # The server is there, and refuses. Waiting would not help.
        if args.embedded:
            embedded.announce(home, url, port)
        if args.json:
            print_json({"url": url, "pid": os.getpid()})
        print("" if args.json else f"Serving each service at {url}/NAME/.", flush=True)

    from burstlane.operations.logs import start_logging

    start_logging("info")
    api = Api()
    serve(
        listener,
        GatewaySettings(url, place, tls, args.domain, grace_s),
        lambda report: api.post(SYNC_PATH, report),
        Cache(embedded.folder(home), server=server, place=repr(place)),
        started,
        _leaving_when_useless(home) if args.embedded else None,
    )


def _leaving_when_useless(home: AppFolder) -> Callable[[Gateway], None]:
    """Return a watcher that stops the gateway once it has had no server and no service for a while.

    Nobody started the embedded gateway by hand, so nobody should have to stop it.
    """
    useful_at = time.monotonic()

    def watch(running: Gateway) -> None:
        nonlocal useful_at
        proxy, now = running.proxy, time.monotonic()
        if not proxy.server_away or any(service.usable for service in proxy.services.values()):
            useful_at = now
        if now - useful_at > _USELESS_FOR_S or not home.path.exists():
            running.stop()

    return watch


def _free_or_any(port: int) -> int:
    """Return `port` if it is free, and otherwise 0. Callers keep the URL, so it should
    not change.
    """
    import socket

    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError):
        return 0
    return port
