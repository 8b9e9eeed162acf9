"""This is a package index on loopback, with small packages made on the spot."""

import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def make_wheel(folder: Path, name, version, requires=(), source=""):
    """Its one module has `VERSION`, and `main`, which a command of the package's name calls."""
    folder.mkdir(parents=True, exist_ok=True)
    wheel, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{name}.py": f"VERSION = {version!r}\ndef main(): print({name!r}, VERSION)\n{source}",
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {one}\n" for one in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return wheel


class Index:
    """This index serves the wheels that a test adds to it."""

    def __init__(self, folder: Path, *, cacheable=False):
        """With `cacheable`, it says that its wheels never change, as PyPI does."""
        self._folder, self.requests = folder, []
        requests = self.requests

        class Handler(SimpleHTTPRequestHandler):
            def end_headers(self):
                if cacheable and self.path.endswith(".whl"):
                    self.send_header("Cache-Control", "max-age=365000000, immutable")
                super().end_headers()

            def log_request(self, *_):
                requests.append(self.path)

        folder.mkdir(parents=True, exist_ok=True)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def add(self, name, version, **options):
        return make_wheel(self._folder / name, name, version, **options)

    def close(self):
        self._server.shutdown()
        self._server.server_close()
