"""This module runs llama.cpp on loopback, with the small model of examples/llm-service."""

import os
import shutil
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from burstlane.supervisor.network.ports import free_port
from tests.support.live import until
from tests.support.parts import REPOSITORY, missing

_PROGRAM = shutil.which("llama-server", path=f"{os.environ['PATH']}:{REPOSITORY}/.tools/llama/bin")


def small_model(folder):
    """Return the model's file, or None if it could not be made or run here."""
    file, convert = folder / "model.gguf", REPOSITORY / "examples/llm-service/to_gguf.py"
    words = [sys.executable, convert, "HuggingFaceTB/SmolLM2-135M-Instruct", file]
    return file if _PROGRAM and find_spec("gguf") and not subprocess.run(words).returncode else None


@contextmanager
def running_llama(weights):
    """Yield the URL of a server that has loaded the model."""

    def is_healthy():
        assert server.poll() is None
        with suppress(OSError), direct.open(f"{url}/health"):
            return True
        return False

    if weights is None:
        missing("llama.cpp (run scripts/install-llama.sh), the gguf package, or the model")
    port, direct = (
        free_port("127.0.0.1"),
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )
    url, options = f"http://127.0.0.1:{port}", f"--port {port} --ctx-size 512 --threads 1"
    with subprocess.Popen([_PROGRAM, "--model", weights, *options.split()]) as server:
        try:
            until(is_healthy, 300)
            yield url
        finally:
            server.kill()
