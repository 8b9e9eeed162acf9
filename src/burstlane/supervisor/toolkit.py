"""The toolkit brings a job uv, bash, a `python` command, and the source of burstlane's library.

They come from the supervisor's installation, or from its pack. A container that the supervisor only
starts sees neither, so for that they are copied into the node's cache.
"""

import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import burstlane
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import STORE_ACCESS, MemberSpec
from burstlane.storage.software import code
from burstlane.supervisor.network.calls import request
from burstlane.supervisor.preparation.caches import built_once, digest_of
from burstlane.supervisor.preparation.spare_packages import SPARES, lend, location_of

# The parts of burstlane that a job's own interpreter reads.
_STARTERS = ("supervisor/for_jobs",)
_FOR_JOBS = ("checkpoint", "queues", "storage", "economics", "model", "system", *_STARTERS)
_FETCH_WITHIN_S = 600


class Toolkit:
    """Provides the programs and the library that one member's commands are lent."""

    def __init__(self, cache: Path, spec: MemberSpec) -> None:
        self._cache, self._spec = cache / "toolkits", spec
        self.for_a_container = bool(spec.get("wrapper"))

    @cached_property
    def folder(self) -> Path:
        """Return the folder whose `bin` ends the PATH, and whose `python` ends PYTHONPATH."""
        source = _source_folder()
        files = _source_files(source) if self.for_a_container else _source_files(source, _STARTERS)
        cache_key = [
            self.for_a_container,
            Path("/bin/sh").exists(),
            [(str(file), file.stat().st_mtime) for file in files],
        ]
        return built_once(self._cache / digest_of(cache_key), self._build)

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
            cache_key = digest_of([str(program), program.stat().st_mtime])
            home = built_once(self._cache / cache_key, partial(_carry, program, pack))
            program = home / program.name
        if home is None or not (home / "lib/loader").exists():
            return [str(program)]
        return [str(home / "lib/loader"), "--library-path", str(home / "lib"), str(program)]

    def spare_bash(self) -> str | None:
        """Return a command that starts our bash, where the job's commands may find no other."""
        if not (self.folder / "bash").exists():
            return None
        return shlex.join([str(self.folder / "bash"), *self.command("bash")[1:]])

    def provide_client_packages(self) -> list[Path]:
        """Link, copy or fetch the Python clients for the job's queue and bucket.

        Return their folders, leaving out any that could not be provided.
        """
        spec, found = self._spec, []
        purposes = [json.loads(spec["env"].get("BURSTLANE_QUEUE", "{}")).get("type")]
        access = json.loads(spec["store_env"].get(STORE_ACCESS, "{}"))
        if "://" in spec["store"] and access.get("direct", True):
            purposes.append("bucket")
        for purpose in (purpose for purpose in purposes if purpose in SPARES):
            folder = self._cache / f"{purpose}-{self.folder.name}"
            with suppress(BurstlaneError):  # The job may well have its own.
                found.append(built_once(folder, partial(self._provide_spares, purpose)))
        return found

    def _provide_spares(self, purpose: str, folder: Path) -> None:
        if purpose == "bucket" or not _own_pack():
            lend(purpose, folder, by_link=not self.for_a_container)
        elif archive := request(
            self._spec["contact"], self._route(f"clients/{purpose}"), {}, bytes
        ):
            code.unpack(archive, folder)
        else:
            raise BurstlaneError("no server answered")

    def _route(self, what: str) -> str:
        return f"/v1/attempts/{self._spec['attempt']}/{self._spec['rank']}/{what}"

    def _fetch_uv(self, folder: Path) -> None:
        """Fetch uv from the server, for a rented node, whose pack comes without it."""
        contact, deadline = self._spec["contact"], time.monotonic() + _FETCH_WITHIN_S
        while not (
            program := request(contact, self._route("uv"), {}, gzip.decompress, timeout_s=120)
        ):
            if time.monotonic() > deadline:
                raise BurstlaneError("the server did not hand over uv, for `requirements`")
            time.sleep(1)
        (folder / "uv").write_bytes(program)
        (folder / "uv").chmod(0o755)

    def _sources(self, folder: Path) -> Path:
        return folder / "sources/burstlane" if self.for_a_container else _source_folder()

    def _build(self, folder: Path) -> None:
        """Fill the toolkit's folder, with copies for a container and otherwise with links."""
        sources = self._sources(folder)
        if self.for_a_container:
            copy_sources(sources.parent)
        library, finder = folder / "python", sources / "supervisor/for_jobs/find_burstlane.py"
        (library / "burstlane").mkdir(parents=True)
        shutil.copyfile(finder, library / "burstlane/__init__.py")
        (library / "burstlane.home").write_text(str(sources.parent), "utf-8")
        # It was built for the supervisor's Python, but its C functions work in any.
        if hasher := location_of("xxhash._xxhash"):
            place = shutil.copyfile if self.for_a_container else os.symlink
            place(hasher, library / "burstlane-xxhash.so")
        # Many systems have only `python3`, and some images have no /bin/sh.
        shell = (
            "/bin/sh" if self.for_a_container or Path("/bin/sh").exists() else shutil.which("sh")
        )
        (folder / "bin").mkdir()
        (folder / "bin/python").write_text(f'#!{shell}\nexec python3 "$@"\n')
        (folder / "bin/python").chmod(0o755)
        if self.for_a_container or _own_pack():
            # Under this name, since a stop tells shells from programs by their files' names.
            shutil.copy(self.command("bash")[0], folder / "bash")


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
    """Copy a program into `folder` with the libraries that it needs, to run in any image."""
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


def _source_files(source: Path, parts: tuple[str, ...] = _FOR_JOBS) -> list[Path]:
    found = (file for part in parts for file in sorted((source / part).rglob("*")))
    return [source / "__init__.py", *(file for file in found if file.suffix in (".py", ".sh"))]
