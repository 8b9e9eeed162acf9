"""`up`, `down`, `server` and `servers` start, stop and list servers."""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from burstlane.cli import embedded
from burstlane.cli.output import note, note_rehearsal, print_json, print_table
from burstlane.client import Client
from burstlane.model.errors import InputError


def up_arguments(parser: ArgumentParser) -> None:
    """Add the flags that name the config and say how the server listens."""
    parser.add_argument(
        "-c",
        "--config",
        metavar="FILE",
        help="the config file (default: ./burstlane.yaml, or the last one used)",
    )
    add = parser.add_argument
    add(
        "--host",
        metavar="IP",
        help="the address to listen on; any but loopback needs TLS (default: 127.0.0.1)",
    )
    add("--port", type=int, help="the port to listen on (default: any free one)")
    add("--advertise", metavar="URL", help="the URL at which nodes reach this server")
    add("--tls-cert", type=_file, metavar="FILE", help="the certificate chain, in PEM")
    add("--tls-key", type=_file, metavar="FILE", help="the certificate's private key")
    add(
        "--tls-ca",
        type=_file,
        metavar="FILE",
        help="the certificate of a private authority that nodes should trust",
    )
    add(
        "--tls-auto",
        action="store_true",
        default=None,
        help="make a TLS certificate, and serve with it",
    )
    add(
        "--plain-http",
        action="store_true",
        default=None,
        help="serve without TLS even on an address that is not loopback",
    )


def up(args: Namespace) -> None:
    """Start the embedded server, or have the one that runs reload its config."""
    home = embedded.own_home()
    config = embedded.config_file(home, args.config)
    started = embedded.start(home, config, _flags(args) or None)
    if not started and _flags(args) and _flags(args) != embedded.last_flags(home):
        raise InputError(
            "The server is running, and listens otherwise. Run `burstlane down` first."
        )
    client = Client(home=home.path)
    info = client.server() if started else client.reload(config)
    for warning in info["warnings"]:
        note(f"warning: {warning}")
    if client.recovery()["paused"]:
        note("warning: it was restored from a backup, and starts nothing until `burstlane resume`.")
    note_rehearsal(info["rehearsal_pools"])
    if args.json:
        print_json(info)
    else:
        using = info["config_file"] or "no config, so this machine alone"
        did = "Started" if started else "Reloaded"
        print(f"{did} {info['url']} (pid {info['pid']}) with {using}.")


def down_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--cancel", action="store_true", help="cancel all work before stopping")


def down(args: Namespace) -> None:
    """Stop the embedded server, and say what work and nodes are still live."""
    home = embedded.own_home()
    was_up = embedded.is_up(home)
    left = embedded.stop(home, cancel=args.cancel) if was_up else {}
    if args.cancel:  # Otherwise the gateway goes on serving, as the replicas do.
        from burstlane.gateway.embedded import stop as stop_gateway

        stop_gateway(home)
    if args.json:
        print_json({"stopped": was_up} | left)
        return
    print("Stopped the server." if was_up else "No server is running.")
    if any(left.values()):
        print(
            f"Unfinished workloads: {left['workloads']}; what runs goes on. Rented nodes: "
            f"{left['nodes']}; each ends with its lease. `burstlane up` picks them up again."
        )


def server_arguments(parser: ArgumentParser) -> None:
    up_arguments(parser)


def server(args: Namespace) -> None:
    """Run the server in this process until it is stopped."""
    import logging

    from burstlane.server.addresses import ListenFlags
    from burstlane.server.serve import serve

    def announce(url: str) -> None:
        words = f"Serving {home.path} at {url}."
        if args.json:
            print_json({"url": url, "pid": os.getpid()})
        elif os.environ.get("BURSTLANE_LOG_FORMAT", "").lower() == "json":
            logging.getLogger(__name__).warning(words)  # Each line of that log has to parse.
        else:
            print(words)
        sys.stdout.flush()

    home, listening = embedded.own_home(), ListenFlags(**_listening(args))
    serve(home, embedded.config_file(home, args.config), listening, announce)


def servers(args: Namespace) -> None:
    found = Client().servers()
    if args.json:
        return print_json(found)
    columns = ("role", "url", "host", "pid", "version", "config")
    print_table(
        [column.upper() for column in columns],
        [[dict(peer)[key] for key in columns] for peer in found],
    )
    if len({peer["config"] for peer in found if peer["role"] != "silent"}) > 1:
        note("warning: the servers' configs differ. Make the files alike, then reload.")
    return None


def _flags(args: Namespace) -> list[str]:
    """Return the listening flags that were given, to pass on to the server that `up` starts."""
    given = {f"--{name.replace('_', '-')}": value for name, value in _listening(args).items()}
    return [flag if value is True else f"{flag}={value}" for flag, value in given.items()]


def _listening(args: Namespace) -> dict[str, Any]:
    names = ("host", "port", "advertise", "tls_cert", "tls_key", "tls_ca", "tls_auto", "plain_http")
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _file(name: str) -> Path:
    return Path(name).absolute()
