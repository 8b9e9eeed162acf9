"""These routes serve the files that a workload made. A `name` may also be an id."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from fastapi.responses import StreamingResponse

from burstlane.db import expiries, queries
from burstlane.model import keys
from burstlane.model.api.outputs import OutputsHeader, TaskOutputsView
from burstlane.model.errors import NotFoundError
from burstlane.model.limits import MAX_TASKS
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.state.records import Attempt
from burstlane.server.installation import CurrentInstallation
from burstlane.server.rules import ReadWorkload
from burstlane.server.store_calls import ask_store, streamed
from burstlane.storage.store import Store
from burstlane.storage.trees.outputs import join_ranks, last_saved, read_outputs
from burstlane.storage.trees.tree import Listing, in_stored_order, read_file, read_files

router = APIRouter(prefix="/workloads")

_BYTES = "application/octet-stream"
_TASKS_AT_ONCE = 8
# Each download holds this many chunks in memory.
_READ_AHEAD = 3
_PIECE_BYTES = 2**20
_MAX_REMEMBERED = 4


@dataclass
class _Outputs:
    """This lists a workload's output files, and how each task ended."""

    files: Listing = field(default_factory=dict)
    tasks: list[TaskOutputsView] = field(default_factory=list)


# Ended workloads' listings are kept, so that fetching files one by one does not reread them.
_remembered: dict[tuple[str, str], _Outputs] = {}


def _files(installation: CurrentInstallation, workload: ReadWorkload) -> Store:
    return installation.files_of(workload.job)


def _attempts(
    installation: CurrentInstallation, workload: ReadWorkload
) -> dict[int, list[Attempt]]:
    """Return each task's attempts, newest first."""
    with installation.database.reading() as connection:
        expiries.require(connection, workload.job, "outputs")
        attempts = queries.attempts_with_kept(connection, workload.job)
    by_task = defaultdict(list)
    for attempt in reversed(attempts):
        by_task[keys.task_index(attempt.task)].append(attempt)
    return dict(sorted(by_task.items()))


Files = Annotated[Store, Depends(_files)]
Attempts = Annotated[dict[int, list[Attempt]], Depends(_attempts)]


@router.get("/{name}/outputs")
async def output_files(files: Files, attempts: Attempts, workload: ReadWorkload) -> dict[str, int]:
    """Return the size of each file. With several tasks, each has a folder named by its index."""
    outputs = await _gather(files, workload.job.spec, attempts)
    return {
        # JSON can't hold a name that is not UTF-8. The archive has such names as they are.
        name.encode(errors="replace").decode(): stored["size"]
        for name, stored in outputs.files.items()
        if not stored.get("folder") and stored["link"] is None
    }


@router.get("/{name}/outputs/{path:path}")
async def output_file(
    files: Files, attempts: Attempts, workload: ReadWorkload, path: str
) -> StreamingResponse:
    """Return the content of one output file."""
    job = workload.job
    outputs = _remembered.get((files.url, job.id)) or await _gather(files, job.spec, attempts)
    if workload.ended_at is not None:
        _remembered[files.url, job.id] = outputs
        for oldest in list(_remembered)[:-_MAX_REMEMBERED]:
            del _remembered[oldest]
    stored = outputs.files.get(path)
    if not stored or stored.get("folder") or stored["link"] is not None:
        raise NotFoundError(
            f"{job.name} has no output {path[:200]!r}. `burstlane outputs` fetches all that it has."
        )
    length = {"Content-Length": str(stored["size"])}
    return StreamingResponse(streamed(read_file(files, stored)), 200, length, _BYTES)


@router.get("/{name}/outputs-archive")
async def archive(
    files: Files,
    attempts: Attempts,
    workload: ReadWorkload,
    task: Annotated[int | None, Query(ge=0, le=MAX_TASKS)] = None,
) -> StreamingResponse:
    """Return all the outputs: one line of JSON that lists them, and then their bytes in order.

    With `task`, they are that task's alone, and lie in no folder of its own.
    """
    if task is None:
        outputs = await _gather(files, workload.job.spec, attempts)
    elif task in attempts:
        read = partial(outputs_of_task, files, workload.job.spec, task, attempts[task])
        view, listing = await ask_store(files, read)
        outputs = _Outputs(listing, [view | {"folder": ""}])
    else:
        name = workload.job.name
        raise NotFoundError(f"{name} has run no task {task}. `burstlane trials {name}` lists them.")
    entries = in_stored_order(outputs.files)
    header = OutputsHeader(
        tasks=outputs.tasks,
        files=[
            (
                name,
                stored["size"],
                stored["mode"],
                stored["modified_ns"],
                stored["link"],
                "folder" in stored,
            )
            for name, stored in entries
        ],
    )
    line = json.dumps(header).encode() + b"\n"

    def pieces() -> Iterator[bytes]:
        yield line
        piece = bytearray()
        for content in read_files(files, [stored for _, stored in entries], _READ_AHEAD):
            for data in content:
                if len(piece) + len(data) < _PIECE_BYTES:
                    piece += data
                    continue
                yield from filter(None, (bytes(piece), data))
                piece.clear()
        yield bytes(piece)

    length = {"Content-Length": str(len(line) + sum(stored["size"] for _, stored in entries))}
    return StreamingResponse(streamed(pieces()), 200, length, _BYTES)


async def _gather(store: Store, spec: WorkloadSpec, attempts: dict[int, list[Attempt]]) -> _Outputs:
    """List the outputs of all tasks, reading those of several at once."""
    outputs, turns = _Outputs(), asyncio.Semaphore(_TASKS_AT_ONCE)

    async def of_task(index: int) -> tuple[TaskOutputsView, Listing]:
        async with turns:
            return await ask_store(
                store, partial(outputs_of_task, store, spec, index, attempts[index])
            )

    for view, listing in await asyncio.gather(*map(of_task, attempts)):
        outputs.tasks.append(view)
        outputs.files |= {view["folder"] + name: stored for name, stored in listing.items()}
    return outputs


def outputs_of_task(
    store: Store, spec: WorkloadSpec, index: int, attempts: Sequence[Attempt]
) -> tuple[TaskOutputsView, Listing]:
    """Return the last attempt's outputs or, where it stored none, the task's newest files."""
    last = attempts[0]
    listings, left = read_outputs(store, keys.outputs_key(last.id)) if last.outcome else ({}, {})
    is_whole = len(listings) >= spec.nodes and not left
    # A job of release 0.1.0 has its `checkpoint_dir` only in a snapshot.
    if not is_whole and (last.outcome != "succeeded" or (spec.checkpoint_dir and not listings)):
        checkpoints = keys.checkpoints_key(last.task)
        for rank, saved in last_saved(store, checkpoints, spec.kept, spec.checkpoint_dir).items():
            if rank not in listings or rank in left:
                listings[rank] = saved | listings.get(rank, {})
    if not listings and last.outcome != "succeeded":
        failed = (attempt for attempt in attempts[1:] if attempt.outcome in ("failed", "timeout"))
        if earlier := next(failed, None):
            listings, left = read_outputs(store, keys.outputs_key(earlier.id))
    view = TaskOutputsView(
        task=index,
        folder=f"{index}/" if spec.task_count > 1 else "",
        state=last.outcome or "running",
        left=[name for names in left.values() for name in names],
    )
    return view, join_ranks(listings)
