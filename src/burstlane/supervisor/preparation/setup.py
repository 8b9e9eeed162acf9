"""A workload's `setup` is run, unless an earlier run could have read only the same things.

All that it can read through burstlane is either part of what is compared, or hidden from it. What
it changed in the working folder is kept beside what it made, and done again for each later task.
"""

import json
import mmap
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from burstlane.model.wire.nodes import MemberSpec
from burstlane.supervisor.preparation.caches import built_once, digest_of
from burstlane.supervisor.workspace import Workspace

# Datasets and `paths` with more entries than this are not compared.
MAX_COMPARED_ENTRIES = 50_000
_MAX_SCRIPT_BYTES = 1_000_000

# These differ from one task or attempt to the next.
_OF_ONE_TASK = re.compile(
    r"BURSTLANE_(?!(?:TEAM|POOL|NODE|MEMBER|PATH|MODULES|TOOLKIT|BASH|SETUP_DIR)$|DATASET_|VIEW_)\w+"
    r"|(?:NODE_|GROUP_|LOCAL_)?RANK|MASTER_(?:ADDR|PORT)|PET_\w+|PORT"
)
# These differ too, but say only which process, pod or GPU it is, and have to stay set.
_NOT_COMPARED = re.compile(
    r"BURSTLANE_MEMBER|SLURM\w*|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|HOSTNAME"
    r"|HOME|(?:OLD)?PWD|JOB_COMPLETION_INDEX"
)

# Runs `setup` to fill a folder, without these variables.
RunSetup = Callable[[Path, list[str]], None]


class Setup:
    """Runs `setup` once for all the tasks on a node that would get the same result."""

    def __init__(
        self, spec: MemberSpec, workspace: Workspace, env: Mapping[str, str], run: RunSetup
    ) -> None:
        self._spec, self._workspace, self._env, self._run = spec, workspace, dict(env), run
        self._workload = spec["attempt"].partition(".")[0]
        self._hidden = sorted(filter(_OF_ONE_TASK.fullmatch, env))
        self._ran = False

    def provide(self, cache: Path, own: Path) -> Path:
        """Return the folder that `setup` has filled: `own`, if it is for this attempt alone."""
        if self._words_in_its_scripts().intersection(self._hidden):
            own.mkdir(parents=True)
            self._run(own, [])
            return own
        folder = built_once(cache / "setups" / self._digest(), self._build, self._describe)
        if not self._ran:
            _repeat_changes(folder, self._workspace.work)
        return folder / "made"

    def _digest(self) -> str:
        """Return a digest of everything that `setup` can read and that is known beforehand."""
        spec, image = self._spec, self._spec["image"]
        variables = {
            name: value.replace(str(self._workspace.work), "")
            for name, value in self._env.items()
            if name not in self._hidden and not _NOT_COMPARED.fullmatch(name)
        }
        # A workload may give any variable a value of its own.
        variables |= {name: spec["env"][name] for name in ("HOME",) if name in spec["env"]}
        datasets = [
            self._state_of(Path(self._env[dataset["variable"]])) for dataset in spec["datasets"]
        ]
        # The path of what the node has fetched changes with its content.
        datasets += [self._env[fetched["variable"]] for fetched in spec.get("remote_inputs", ())]
        # A tag may name another image tomorrow.
        pinned = image is None or "@sha256:" in image
        return digest_of(
            [
                *(spec["setup"], spec["code"], spec["environment"], spec.get("strict")),
                *(image, pinned or self._workload, variables, datasets),
                bool(self._env.get("CUDA_VISIBLE_DEVICES")),
            ]
        )

    def _describe(self, folder: Path) -> str:
        """Return what has to be the same besides, and is only known once `setup` has run."""
        paths = [self._state_of(Path(path)) for path in self._spec.get("paths", ())]
        tied_to = {"task": str(self._workspace.root), "attempt": self._spec["attempt"]}
        ties = [value for name, value in tied_to.items() if (folder / f"for-one-{name}").exists()]
        return digest_of([paths, ties])

    def _build(self, folder: Path) -> None:
        """Run `setup` into the cache, and note if its result serves only one task or attempt."""
        work, made = self._workspace.work, folder / "made"
        made.mkdir()
        before = dict(_entries(work))
        self._run(made, self._hidden)
        self._ran = True
        _keep_changes(work, before, folder)
        if _mentions(folder, self._workspace.root.name):  # As after `pip install -e .`.
            (folder / "for-one-task").touch()
        if self._spec.get("in_an_image") and not any(made.iterdir()):
            # Whatever it did, it did to a container that the next attempt will not have.
            (folder / "for-one-attempt").touch()

    def _state_of(self, path: Path) -> object:
        """Return a digest of a folder, or the workload's name if it is too large to compare."""
        entries = list(islice(_entries(path.resolve()), MAX_COMPARED_ENTRIES + 1))
        if len(entries) > MAX_COMPARED_ENTRIES:
            return self._workload
        return digest_of(sorted(entries))

    def _words_in_its_scripts(self) -> set[str]:
        """Return the words of `setup`, of the folder's files that it names, and so on down."""
        work, words, texts = self._workspace.work, set[str](), [self._spec["setup"] or ""]
        read: set[Path] = set()
        while texts:
            text = texts.pop()
            words.update(re.findall(r"\w+", text))
            for name in set(re.findall(r"(?<![\w./-])[\w.][\w./-]{0,200}", text)):
                for file in (work / name, work / f"{name.replace('.', '/')}.py"):
                    with suppress(OSError):
                        if file not in read and file.is_relative_to(work) and file.is_file():
                            read.add(file)
                            with file.open(errors="replace") as content:
                                texts.append(content.read(_MAX_SCRIPT_BYTES))
        return words


def _entries(root: Path, below: str = "") -> Iterator[tuple[str, tuple[int, int, int]]]:
    """Yield each name, parents first, with what changes when it is written. No link is followed."""
    with suppress(OSError):
        status = (root / below).lstat()
        if (root / below).is_symlink() or not (root / below).is_dir():
            yield below, (status.st_mode, status.st_size, status.st_mtime_ns)
            return
        yield below, (status.st_mode, 0, 0)
        for name in os.listdir(root / below):  # noqa: PTH208 (only the names are needed)
            yield from _entries(root, f"{below}/{name}" if below else name)


def _keep_changes(work: Path, before: Mapping[str, object], folder: Path) -> None:
    """Record in `folder` what `setup` changed in the working folder."""
    after = dict(_entries(work))
    changed = [name for name, state in after.items() if name and before.get(name) != state]
    for name in changed:
        _copy(work / name, folder / "work" / name)
    changes = {"removed": sorted(before.keys() - after.keys(), reverse=True), "changed": changed}
    (folder / "changes.json").write_text(json.dumps(changes))


def _repeat_changes(folder: Path, work: Path) -> None:
    """Make in the working folder the changes that an earlier run of `setup` made."""
    changes = json.loads((folder / "changes.json").read_text())
    for path in (work / name for name in changes["removed"]):
        if path.is_dir() and not path.is_symlink():
            path.rmdir()
        else:
            path.unlink()
    for name in changes["changed"]:
        _copy(folder / "work" / name, work / name)


def _copy(source: Path, target: Path) -> None:
    """Copy a file or a link, or make a folder, in place of whatever is there."""
    is_folder = source.is_dir() and not source.is_symlink()
    if target.is_symlink() or target.is_file():
        target.unlink()
    elif target.is_dir() and not is_folder:
        target.rmdir()
    (target if is_folder else target.parent).mkdir(parents=True, exist_ok=True)
    if source.is_symlink() or source.is_file():
        shutil.copy2(source, target, follow_symlinks=False)


def _mentions(folder: Path, text: str) -> bool:
    """Return whether any file or link in the folder has this text, but as a note of its origin."""
    wanted = os.fsencode(text)
    for name, (_, size, _) in _entries(folder):
        entry = folder / name
        if entry.is_symlink():
            if wanted in os.fsencode(entry.readlink()):
                return True
        elif size and entry.suffix != ".pyc" and entry.name != "direct_url.json":
            with entry.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                if data.find(wanted) >= 0:
                    return True
    return False
