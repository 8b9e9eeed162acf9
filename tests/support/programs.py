"""These helpers run a real server program on a free loopback port."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager

from tests.support.live import until
from tests.support.parts import missing


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, port):
    """Run the command, in a folder of its own, from when it listens until the block ends."""
    if not shutil.which(command[0]):
        missing(command[0])
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        server = subprocess.Popen([*map(str, command)], cwd=folder, stdout=log, stderr=log)

        def listens():
            log.seek(0, 0 if server.poll() is not None else 1)
            assert server.returncode is None, log.read().decode()[-3000:]
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            until(listens, timeout=120)
            yield server
        finally:
            server.kill()
            server.wait()


@contextmanager
def prometheus(config_file):
    """Yield its URL."""
    port = free_port()
    options = [f"--config.file={config_file}", f"--web.listen-address=127.0.0.1:{port}"]
    with serving(["prometheus", *options, "--storage.tsdb.path=data"], port):
        yield f"http://127.0.0.1:{port}"
