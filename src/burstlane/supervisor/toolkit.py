"""What burstlane brings to a job: uv, bash, a `python` command, and its own library's source.

They come from the supervisor's installation, or from its pack. A container that the supervisor
only starts sees neither, so for that they are copied into the node's cache.
"""

import gzip
import re
import shlex
import shutil
import subprocess
import sys
import time
from functools import cached_property, partial
from pathlib import Path

import burstlane
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire import MemberSpec
from burstlane.supervisor.caches import built_once, digest_of
from burstlane.supervisor.calls import request

# The parts of burstlane that a job's own interpreter reads.
_FOR_JOBS = ("checkpoint", "queues", "storage", "economics", "model", "supervisor/for_jobs")
# Many systems have only `python3`. This comes last on the PATH.
_PYTHON = '#!/bin/sh\nexec python3 "$@"\n'
_FETCH_WITHIN_S = 600


class Toolkit:
    def __init__(self, cache: Path, spec: MemberSpec) -> None:
        self._cache, self._spec = cache / "toolkits", spec
        self.for_a_container = bool(spec.get("wrapper"))

    @cached_property
    def folder(self) -> Path:
        """Has `bin` for the end of the PATH, and `python` for the end of PYTHONPATH."""
        source = _source_folder()
        files = _source_files(source) if self.for_a_container else [source / "__init__.py"]
        edition = [self.for_a_container, [(str(file), file.stat().st_mtime) for file in files]]
        return built_once(self._cache / digest_of(edition), self._build)

    @property
    def library(self) -> Path:
        return self.folder / "python"

    @property
    def describe_python(self) -> Path:
        return self._sources(self.folder) / "supervisor/for_jobs/describe_python.py"

    @property
    def strict_prelude(self) -> Path:
        return self._sources(self.folder) / "supervisor/for_jobs/strict.sh"

    def command(self, name: str) -> list[str]:
        """Return the words that start `uv` or `bash` where the job runs."""
        if pack := _own_pack():
            home, program = pack, pack / name
            if not program.exists():
                fetched = self._cache / f"{name}-{digest_of((pack / 'python').stat().st_mtime)}"
                program = built_once(fetched, self._fetch_uv) / name
        else:
            home, program = None, installed_program(name)
        if self.for_a_container:
            edition = digest_of([str(program), program.stat().st_mtime])
            home = built_once(self._cache / edition, partial(_carry, program, pack))
            program = home / program.name
        if home is None or not (home / "lib/loader").exists():
            return [str(program)]
        return [str(home / "lib/loader"), "--library-path", str(home / "lib"), str(program)]

    def _fetch_uv(self, folder: Path) -> None:
        """Fetch uv from the server, for a rented node, whose pack comes without it."""
        spec, deadline = self._spec, time.monotonic() + _FETCH_WITHIN_S
        path = f"/v1/attempts/{spec['attempt']}/{spec['rank']}/uv"
        while not (program := request(spec["contact"], path, {}, gzip.decompress, timeout_s=120)):
            if time.monotonic() > deadline:
                raise BurstlaneError("the server did not hand over uv, for `requirements`")
            time.sleep(1)
        (folder / "uv").write_bytes(program)
        (folder / "uv").chmod(0o755)

    def _sources(self, folder: Path) -> Path:
        return folder / "sources/burstlane" if self.for_a_container else _source_folder()

    def _build(self, folder: Path) -> None:
        sources = self._sources(folder)
        if self.for_a_container:
            copy_sources(sources.parent)
        (library := folder / "python").mkdir()
        shutil.copyfile(sources / "supervisor/for_jobs/find_burstlane.py", library / "burstlane.py")
        (library / "burstlane.home").write_text(str(sources.parent), "utf-8")
        _write_program(folder / "bin/python", _PYTHON)
        if self.for_a_container or _own_pack():
            bash = f'#!/bin/sh\nexec {shlex.join(self.command("bash"))} "$@"\n'
            _write_program(folder / "shell/bash", bash)


def installed_program(name: str) -> Path:
    """Return where this machine has `uv`, which comes with burstlane, or `bash`."""
    if name == "uv":
        from uv import find_uv_bin

        return Path(find_uv_bin())
    if not (found := shutil.which(name, path="/bin:/usr/bin:/usr/local/bin")):
        raise BurstlaneError(f"This machine has no {name}. Install it.")
    return Path(found)


def copy_sources(folder: Path) -> None:
    """Put a `burstlane` package in `folder` that has the parts for jobs, as source."""
    source = _source_folder()
    for file in _source_files(source):
        copy = folder / "burstlane" / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def copy_libraries(programs: list[Path], lib: Path) -> None:
    """Copy the C libraries that the programs need, and glibc's loader under the name `loader`."""
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for name, path in set(re.findall(r"^\t(?:(\S+) => )?(/\S+) \(0x", listing, re.MULTILINE)):
        is_loader = Path(path).name.startswith(("ld-", "ld64"))
        shutil.copy(path, lib / ("loader" if is_loader else Path(name or path).name))


def _carry(program: Path, pack: Path | None, folder: Path) -> None:
    shutil.copy(program, folder)
    if pack:
        shutil.copytree(pack / "lib", folder / "lib", ignore=shutil.ignore_patterns("libpython*"))
    else:
        (folder / "lib").mkdir()
        copy_libraries([program], folder / "lib")


def _own_pack() -> Path | None:
    """Return the folder of the packed supervisor, if this is one."""
    folder = Path(sys.executable).parent
    return folder if (folder / "modules.zip").exists() else None


def _source_folder() -> Path:
    pack = _own_pack()
    return pack / "sources/burstlane" if pack else Path(burstlane.__file__).parent


def _source_files(source: Path) -> list[Path]:
    found = (file for part in _FOR_JOBS for file in sorted((source / part).rglob("*")))
    return [source / "__init__.py", *(file for file in found if file.suffix in (".py", ".sh"))]


def _write_program(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
