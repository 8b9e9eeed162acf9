"""These helpers look inside a running attempt as a person would, on any engine."""

import fcntl
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import termios
import threading
from contextlib import suppress

from burstlane.supervisor.network.ports import free_port
from tests.support.live import until

# It sends back all that it was sent, once the sender has finished.
ECHO = """
import socket, sys, threading
def serve(connection):
    with connection:
        connection.sendall(connection.makefile("rb").read())
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print("listening")
while True:
    threading.Thread(target=serve, args=[listener.accept()[0]]).start()
"""


def serve_echo(live, name, **spec):
    """Run a job that listens on its own loopback, and return the port."""
    port = free_port("127.0.0.1")
    live.submit(name, f"python3 echo.py {port}", {"echo.py": ECHO}, env={"COLOUR": "teal"}, **spec)
    live.wait_for_log(name, "listening")
    until(lambda: live.client.workload(name)["state"] == "running")
    return port


def echoed(port, data):
    with socket.create_connection(("127.0.0.1", port), timeout=120) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


class Screen:
    """This runs `burstlane exec` in a terminal of its own."""

    def __init__(self, live, *words):
        self._terminal, self._other_side = os.openpty()
        self._size(30, 100)
        self._settings, self._shown = termios.tcgetattr(self._other_side), b""
        self._process = subprocess.Popen(
            [sys.executable, "-m", "burstlane", "exec", *words],
            env=live.env | {"TERM": "vt100"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._other_side),
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._reader.join()
        os.close(self._terminal)
        os.close(self._other_side)

    def type(self, keys):
        os.write(self._terminal, keys.encode())

    def expect(self, text):
        try:
            until(lambda: text.encode() in self._shown)
        except AssertionError as error:
            error.add_note(self._shown.decode(errors="replace"))
            raise

    def resize(self, rows, columns):
        self._size(rows, columns)
        self._process.send_signal(signal.SIGWINCH)

    def exit_code(self):
        """Wait for the command's end, and check that it has put the terminal back as it was."""
        code = self._process.wait(120)
        assert termios.tcgetattr(self._other_side) == self._settings
        return code

    def _size(self, rows, columns):
        fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def _read(self):
        with suppress(OSError):
            while self._process.poll() is None:
                if select.select([self._terminal], [], [], 0.05)[0]:
                    self._shown += os.read(self._terminal, 2**16)


def look_around(live, name, port):
    """Run a command, use a terminal and reach the port of a job that `serve_echo` has started."""
    done = live.client.exec(name, "ls echo.py; echo $COLOUR >&2; cat; exit 3", input=b"typed")
    assert (done.returncode, done.stdout, done.stderr) == (3, b"echo.py\ntyped", b"teal\n")
    with Screen(live, name) as screen:
        screen.type("echo $TERM $(stty size)\n")
        screen.expect("vt100 30 100")
        screen.resize(40, 120)
        screen.type(
            "until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; echo $((6 * 7))ok\n"
        )
        screen.expect("42ok")
        screen.type("sh -c 'echo $((5 * 5))asleep; exec sleep 600'\n")
        screen.expect("25asleep")
        screen.type("\x03")  # Ctrl-C ends the program, and not the shell.
        screen.expect("^C")
        screen.type("exit $(($? - 123))\n")
        assert screen.exit_code() == 7
    data = os.urandom(2**20)
    with live.client.forward(name, port) as forward:
        assert [echoed(forward.port, data) for _ in range(2)] == [data, data]
