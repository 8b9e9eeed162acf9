"""`exec` and `forward` reach into a running attempt."""

import os
import re
import shlex
import signal
import sys
import termios
import threading
import time
import tty
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from burstlane.cli.output import note, plain, print_json
from burstlane.client import BurstlaneError, Client, InputError, NotRunningError
from burstlane.client._api import Api
from burstlane.client._inside import Entrance, PortForward, TunnelCutError, carry
from burstlane.model.wire.inside import CommandRequest, Terminal
from burstlane.system.frames import CHUNK_BYTES, Frame, FramedSocket, FrameKind

# As with ssh, this exit code says that the command's own is not known.
_CUT_SHORT = 255
_MAX_PORTS = 100


def _target_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help="a workload's name or id")
    add("--task", type=int, metavar="N", help="the shard, trial or replica, counted from 0")
    add("--node", type=int, default=0, metavar="N", help="the node of a gang (default: 0)")
    add("--wait", action="store_true", help="if it is not running yet, wait until it is")


def _entrance(client: Client, args: Namespace) -> Entrance:
    """Return the way into the task, and with --wait only once that is running."""
    entrance, told = Api(client).entrance(args.name, args.task, args.node), False
    while args.wait:
        try:
            entrance.check()
            break
        except NotRunningError as error:
            if not told:
                note(plain(f"{error} Waiting."))
            told = True
            time.sleep(0.5)
    return entrance


def exec_arguments(parser: ArgumentParser) -> None:
    parser.usage = "burstlane exec NAME [options] [-- COMMAND...]"
    _target_arguments(parser)
    parser.add_argument(
        "-t",
        "--tty",
        action=BooleanOptionalAction,
        help="give it a terminal (default: if standard input and output are terminals)",
    )
    parser.add_argument(
        "--ssh",
        action="store_true",
        help="speak SSH on standard input and output, as the ProxyCommand of an editor",
    )
    parser.set_defaults(command=())


def exec(args: Namespace) -> int:
    """Run a command or a shell in the attempt, and return its exit code."""
    if args.ssh and (args.command or args.tty or args.json):
        raise InputError("With --ssh it is `ssh` that asks for a command or a terminal.")
    if args.json and (args.tty or not args.command):
        raise InputError("--json is for a command's output. Add `-- COMMAND`, without --tty.")
    if len(args.command) == 1 and shlex.quote(args.command[0]) != args.command[0]:
        args.command = ["eval", *args.command]  # As with `run`, one quoted word is a script.
    entrance = _entrance(Client(), args)
    try:
        if args.ssh:
            return _serve_ssh(entrance)
        return _capture(entrance, args.command) if args.json else _attach(entrance, args)
    except NotRunningError as error:
        raise NotRunningError(f"{error} With --wait, this waits for it.") from None
    except TunnelCutError as error:
        note(f"error: {error}")
        return _CUT_SHORT


def _attach(entrance: Entrance, args: Namespace) -> int:
    """Run the command with this process's own standard streams."""
    has_terminal = os.isatty(0) and os.isatty(1) if args.tty is None else args.tty
    kind = os.environ.get("TERM", "")
    kind = kind if re.fullmatch(r"[\w.+-]{1,100}", kind, re.ASCII) else "xterm"
    rows, columns = _window()
    terminal = Terminal(kind=kind, rows=rows, columns=columns) if has_terminal else None
    tunnel = entrance.open(CommandRequest(command=list(args.command), terminal=terminal))
    outputs: dict[int, Callable[[bytes], object]] = {
        FrameKind.DATA: partial(_write, 1),
        FrameKind.ERRORS: partial(_write, 2),
    }
    with ExitStack() as held:
        if has_terminal and os.isatty(0):
            held.enter_context(_raw_terminal(tunnel))
        return carry(tunnel, partial(os.read, 0, CHUNK_BYTES), outputs)


def _capture(entrance: Entrance, command: list[str]) -> int:
    done = entrance.run(command, partial(os.read, 0, CHUNK_BYTES))
    stdout, stderr = (output.decode(errors="replace") for output in (done.stdout, done.stderr))
    print_json({"exit_code": done.returncode, "stdout": stdout, "stderr": stderr})
    return done.returncode


def _serve_ssh(entrance: Entrance) -> int:
    try:
        from burstlane.cli.commands.work.ssh_server import serve_ssh
    except ImportError:
        raise InputError(
            "--ssh needs burstlane's `ssh` extra. In its source folder, run: pip install '.[ssh]'"
        ) from None
    entrance.check()
    serve_ssh(entrance)
    return 0


@contextmanager
def _raw_terminal(tunnel: FramedSocket) -> Iterator[None]:
    """Pass every key and each change of size to the attempt, and then put the terminal back."""

    def send_size() -> None:
        with suppress(OSError):
            tunnel.send(Frame.of(FrameKind.RESIZE, _window()))

    # A handler may interrupt this thread while it holds the tunnel's lock, so another sends.
    signal.signal(
        signal.SIGWINCH, lambda *_: threading.Thread(target=send_size, daemon=True).start()
    )
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    settings = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSADRAIN)  # What was typed ahead is kept.
        yield
    finally:
        with suppress(termios.error):  # The terminal may have gone.
            termios.tcsetattr(0, termios.TCSADRAIN, settings)


def _window() -> tuple[int, int]:
    for descriptor in (0, 1):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            return rows or 24, columns or 80
    return 24, 80


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def forward_arguments(parser: ArgumentParser) -> None:
    _target_arguments(parser)
    parser.add_argument(
        "ports",
        metavar="PORT[:LOCAL]",
        nargs="+",
        help="a port in the attempt, and the port here if it is another; 0 takes any free one",
    )


def forward(args: Namespace) -> None:
    """Offer the attempt's ports on this machine, until Ctrl-C or the workload's end."""
    pairs = [_ports(text) for text in args.ports]
    if len(pairs) > _MAX_PORTS:
        raise InputError(f"That is over the limit of {_MAX_PORTS} ports. Name fewer.")
    client, told_at = Client(), dict[str, float]()

    def tell(error: BurstlaneError) -> None:
        """Print why a connection failed, but not for each of a browser's many tries."""
        if time.monotonic() > told_at.get(words := plain(str(error)), -60) + 10:
            told_at[words] = time.monotonic()
            note(words)

    entrance = _entrance(client, args)
    entrance.check()
    with ExitStack() as held:
        local_ports = [
            (remote, held.enter_context(PortForward(entrance, remote, local, tell)).port)
            for remote, local in pairs
        ]
        if args.json:
            print_json([{"port": remote, "local": local} for remote, local in local_ports])
        for remote, local in () if args.json else local_ports:
            print(plain(f"Port {remote} of {args.name} is at http://127.0.0.1:{local}"))
        sys.stdout.flush()
        workload = client.wait(entrance.workload)
    note(plain(f"{workload['name']} has ended."))


def _ports(text: str) -> tuple[int, int]:
    """Return the attempt's port and the local one."""
    if not (found := re.fullmatch(r"([0-9]{1,5})(?::([0-9]{1,5}))?", text)):
        raise InputError(f"{text[:40]!r} is not a port. Write 6006, or 6006:7000 for 7000 here.")
    return int(found[1]), int(found[2] or found[1])
