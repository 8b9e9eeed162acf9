"""This program packs the supervisor into a folder that runs in any Linux image, even an empty one.

    python -m burstlane.engines.kubernetes.runtime FOLDER

It holds this Python with its own loader and C libraries, the few packages that the supervisor
imports, root certificates, a static busybox for images with no shell, and what jobs are given:
uv, bash, and the source of the library that they may import.
"""

import compileall
import importlib.util
import marshal
import py_compile
import re
import shutil
import ssl
import subprocess
import sys
import sysconfig
import zipfile
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path

from burstlane.model.errors import BurstlaneError
from burstlane.supervisor.preparation.spare_packages import location_of
from burstlane.supervisor.toolkit import copy_libraries, copy_sources, installed_program

_PURE_PACKAGES = ("packaging", "pathspec", "typing_extensions")
_NATIVE_PACKAGES = ("obstore", "psutil", "xxhash")
# This is all that the supervisor imports beside burstlane and the standard library.
PACKAGES = (*_PURE_PACKAGES, *_NATIVE_PACKAGES)
_NAME_SERVICES = ("libnss_files.so.2", "libnss_dns.so.2")
_NOT_ON_A_NODE = re.compile("__pycache__|planner|policy|server|db")
_UNUSED = re.compile(
    r"(site-packages|dist-packages|tests?|idlelib|lib2to3|ensurepip|venv|turtle.*|pydoc.*|distutils"
    r"|unittest|config-.*|__pycache__|_?tkinter.*|_?curses.*|_?sqlite3.*|_?g?dbm.*|readline.*"
    r"|_test.*|_ctypes_test.*|_xxsub.*|_xxtest.*|xxlimited.*|nis\..*|_codecs_.*|ossaudiodev.*)"
)


def pack(folder: Path, *, shell: bool = True) -> None:
    """Fill an empty folder with the supervisor and all that it needs to run."""
    if folder.exists() and any(folder.iterdir()):
        raise BurstlaneError(f"{folder} is not empty. Name a new folder.")
    for name in ("lib", "modules", "shell"):
        (folder / name).mkdir(parents=True)
    shutil.copy(Path(sys.executable).resolve(), folder / "python")
    # Beside the program, this file sets the whole module path, and makes it ignore PYTHON*.
    (folder / "python._pth").write_text("modules.zip\nmodules\n")
    _pack_python_code(folder / "modules.zip")
    _copy_native_modules(folder / "modules")
    tools = [Path(shutil.copy(installed_program(name), folder)) for name in ("bash", "uv")]
    copy_sources(folder / "sources")
    programs = [folder / "python", *tools, *(folder / "modules").rglob("*.so")]
    _copy_libraries(programs, folder / "lib")
    if strip := shutil.which("strip"):
        # Every pod copies all this, and a Python built from source is mostly debugging symbols.
        built = [*folder.glob("lib/libpython*"), *folder.glob("modules/*.so")]
        subprocess.run([strip, "--strip-debug", *built], capture_output=True)
    if shell:
        _copy_shell(folder / "shell")
    shutil.copy(Path(__file__).with_name("start.sh"), folder)
    if roots := ssl.get_default_verify_paths().cafile:
        shutil.copy(roots, folder / "roots.pem")
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755 if path.is_dir() or path.stat().st_mode & 0o100 else 0o644)


def _source_of(package: str) -> Path:
    if (location := location_of(package)) is None:
        fix = "In burstlane's source folder, run `pip install '.[kubernetes,buckets]'`."
        raise BurstlaneError(f"{package} is not installed. {fix}")
    return location


def _unused(_: str, names: list[str]) -> list[str]:
    return [name for name in names if _UNUSED.fullmatch(name)]


def _pack_python_code(archive: Path) -> None:
    """Pack the modules as one file of bytecode, which is quick to copy and needs no compiling."""
    standard = Path(sysconfig.get_path("stdlib"))
    files = [(standard, file) for file in _modules_in(standard, _UNUSED)]
    for source in map(_source_of, ("burstlane", *_PURE_PACKAGES)):
        files += [(source.parent, file) for file in _modules_in(source, _NOT_ON_A_NODE)]
    with zipfile.ZipFile(archive, "w") as packed:
        for root, file in files:
            # As an import does, this takes the bytecode that is cached, which most of it is.
            code = SourceFileLoader(file.stem, str(file)).get_code(file.stem)
            name = str(file.relative_to(root).with_suffix(".pyc"))
            packed.writestr(name, importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(code))


def _modules_in(path: Path, left_out: re.Pattern[str]) -> Iterator[Path]:
    if path.suffix == ".py":
        yield path
    for child in sorted(path.iterdir()) if path.is_dir() else ():
        if not left_out.fullmatch(child.name):
            yield from _modules_in(child, left_out)


def _copy_native_modules(modules: Path) -> None:
    standard = Path(sysconfig.get_path("stdlib"), "lib-dynload")
    if standard.is_dir():
        shutil.copytree(standard, modules, ignore=_unused, dirs_exist_ok=True)
    for source in map(_source_of, _NATIVE_PACKAGES):
        shutil.copytree(source, modules / source.name, ignore=_unused)
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH  # Copying changes the files' times.
    compileall.compile_dir(modules, quiet=2, invalidation_mode=unchecked)


def _copy_libraries(programs: list[Path], lib: Path) -> None:
    """Copy the loader and the C libraries that these programs need into `lib`."""
    # The original Python is listed too, since a copy can't find libraries at a path relative to it.
    name_services = _name_services()
    for module in name_services:
        shutil.copy(module, lib)
    copy_libraries([Path(sys.executable).resolve(), *programs, *name_services], lib)
    if not (lib / "loader").exists():
        raise BurstlaneError("This Python is not linked against glibc. Pack with one that is.")


def _name_services() -> list[Path]:
    """Return the modules with which glibc before 2.34 looks up users and hosts.

    It loads them only when it needs them, so ldd does not list them, and a newer image has only
    empty ones under their names.
    """
    mapped = re.search(
        r"(/\S+)/libc[.-][^/\s]*$", Path("/proc/self/maps").read_text(), re.MULTILINE
    )
    modules = (Path(mapped[1], name) for name in _NAME_SERVICES) if mapped else ()
    return [module for module in modules if module.exists()]


def _copy_shell(shell: Path) -> None:
    busybox = shutil.which("busybox")
    if not busybox or b"=>" in subprocess.run(["ldd", busybox], capture_output=True).stdout:
        raise BurstlaneError("There is no static busybox here. Install busybox-static.")
    # busybox is whichever program it is named after.
    shutil.copy(busybox, shell / "sh")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], ["--no-shell"]):
        sys.exit("usage: python -m burstlane.engines.kubernetes.runtime FOLDER [--no-shell]")
    try:
        pack(Path(sys.argv[1]), shell=len(sys.argv) == 2)
    except BurstlaneError as error:
        sys.exit(str(error))
