"""This module runs llama.cpp with the small model of examples/llm-service, and calls models."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from burstlane.supervisor.network.ports import free_port
from tests.support.live import until
from tests.support.parts import REPOSITORY, missing

_PROGRAM = shutil.which("llama-server", path=f"{os.environ['PATH']}:{REPOSITORY}/.tools/llama/bin")


def small_model(folder):
    """Return the model's file, or None if it could not be made or run here."""
    file, convert = folder / "model.gguf", REPOSITORY / "examples/llm-service/to_gguf.py"
    words = [sys.executable, convert, "HuggingFaceTB/SmolLM2-135M-Instruct", file]
    return file if _PROGRAM and find_spec("gguf") and not subprocess.run(words).returncode else None


def pack_release(archive):
    """Write the server and the libraries that came with it to a tar file, as a release has them."""
    program = Path(_PROGRAM).resolve()
    linked = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    with tarfile.open(archive, "w", dereference=True) as release:
        release.add(program, "bin/llama-server")
        for name, path in re.findall(r"(\S+) => (/\S+)", linked):
            if Path(path).is_relative_to(program.parents[1]):
                release.add(path, f"lib/{name}")


@contextmanager
def running_llama(weights, alias):
    """Yield the URL of a server that has loaded the model, and names it `alias` in its replies."""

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
    url = f"http://127.0.0.1:{port}"
    options = f"--alias {alias} --port {port} --ctx-size 512 --threads 1"
    # A spike keeps it busy, and must not starve an emulated machine that is booting.
    with subprocess.Popen(["nice", _PROGRAM, "--model", weights, *options.split()]) as server:
        try:
            until(is_healthy, 300)
            yield url
        finally:
            server.kill()


class Callers:
    """Each streams one completion after another, and never retries.

    `aliases` holds the names that the servers which answered gave to their model.
    """

    def __init__(self, url, token, count, model="smollm2", pause_s=0):
        from openai import OpenAI

        self._model, self._pause_s = model, pause_s
        self._client = OpenAI(base_url=f"{url}/v1", api_key=token, max_retries=0, timeout=900)
        self._stopping, self.replies, self.errors, self.aliases = False, [], [], set()
        self._threads = [threading.Thread(target=self._call) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def _call(self):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        while not self._stopping:
            try:
                chunks = list(
                    self._client.chat.completions.create(
                        model=self._model,
                        messages=question,
                        max_tokens=8,
                        temperature=0,
                        stream=True,
                        stream_options={"include_usage": True},
                    )
                )
                choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
                assert choices[-1].finish_reason and chunks[-1].usage, "the stream was cut"
            except Exception as error:
                self.errors.append(error)
                return
            self.replies.append("".join(choice.delta.content or "" for choice in choices))
            self.aliases.add(chunks[-1].model)
            time.sleep(self._pause_s)

    def wait_for(self, more):
        goal = len(self.replies) + more
        until(lambda: self.errors or len(self.replies) >= goal, 300)
        assert not self.errors

    def stop(self):
        self._stopping = True
        for thread in self._threads:
            thread.join()
