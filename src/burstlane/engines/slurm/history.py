"""This module reads from Slurm's accounting what jobs have used, whether or not we were up."""

import re
import secrets
import time
from collections.abc import Callable, Iterator

from burstlane.engines.slurm.accounts import amounts
from burstlane.engines.slurm.commands import SlurmCommands, SlurmError
from burstlane.engines.slurm.jobs import AdminComment
from burstlane.engines.slurm.listing import SlurmListing, SlurmScope
from burstlane.formats.sbatch.slurm_syntax import gpus_by_type
from burstlane.model.native import NativeUse

_COLUMNS = ("JobID", "User", "Account", "Partition", "Start", "End", "AllocTRES", "NodeList")
_FREE_TEXT = ("AdminComment", "SubmitLine")


def uses_between(
    commands: SlurmCommands,
    listing: SlurmListing,
    period: tuple[float, float],
    team_of: Callable[[str, str], str | None],
) -> Iterator[NativeUse]:
    """Yield every run of a native job in the pool's partitions that overlaps the period."""
    backlog = re.search(r"DBD Agent queue size: *(\d+)", commands.run("sdiag"))
    if backlog and int(backlog[1]):
        raise SlurmError("slurmctld has records that it has yet to hand to slurmdbd.")
    # sacct takes times only as dates, and its commands run in UTC.
    since, until = (time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(moment)) for moment in period)
    separator, columns, scope = f"|{secrets.token_hex(4)}|", (*_COLUMNS, *_FREE_TEXT), listing.scope
    cells = commands.run(
        *("sacct", "--allusers", "--allocations", "--duplicates", "--noheader", "--parsable"),
        *("--state=RUNNING", f"--starttime={since}", f"--endtime={until}"),
        *(f"--format={','.join(columns)}", f"--delimiter={separator}"),
    ).split(separator)
    if cells.pop().strip() or len(cells) % len(columns):
        raise SlurmError("sacct's answer can't be read. burstlane needs Slurm 22.05 or newer.")
    for first in range(0, len(cells), len(columns)):
        job, user, account, partition, start, end, resources, nodes, comment, command = map(
            str.strip, cells[first : first + len(columns)]
        )
        if not start.isdecimal() or partition.partition(",")[0] not in listing.home_partitions:
            continue
        listed = listing.by_id.get(job)
        if not (scope.is_attempt(listed) if listed else _was_attempt(scope, comment, command)):
            held = amounts("", resources)
            # The accounts have a GPU's type only if AccountingStorageTRES names that type.
            gres_type = listed.gpu_type if listed else _type_asked_for(command)
            yield NativeUse(
                job,
                team_of(account, user) or account or None,
                user,
                _gpus(scope, held, listing.share_held(gres_type, nodes)),
                held.get("cpu", 0) * 1000,
                float(start),
                float(end) if end.isdecimal() else None,
            )


def _was_attempt(scope: SlurmScope, admin_comment: str, command: str) -> bool:
    """Return whether a job that squeue has forgotten was charged to an attempt."""
    comment = AdminComment.parse(admin_comment)
    if comment.mark:
        return comment.mark.installation == scope.installation and not comment.plain
    # Slurm keeps a job's comment only if it is told to, but it always keeps its command line.
    return f" --comment=burstlane-run:{scope.installation}:{scope.pool}:" in command


def _type_asked_for(command: str) -> str | None:
    """Return the type of GPU that a command line such as `sbatch --gres=gpu:a100:1` names."""
    found = re.search(r" --(?:gres[= ]|(gpus)(?:-per-\w+)?[= ])(\S+)", command)
    if not found:
        return None
    return next(iter(gpus_by_type(f"gpu:{found[2]}" if found[1] else found[2])), None)


def _gpus(scope: SlurmScope, held: dict[str, int], untyped_share: float) -> float:
    """Return the GPUs that a job held, with each slice as its part of a whole one."""
    typed = {name[9:]: count for name, count in held.items() if name.startswith("gres/gpu:")}
    untyped = max(held.get("gres/gpu", 0) - sum(typed.values()), 0)
    known = sum(count * scope.share_of(name) for name, count in typed.items())
    return untyped * untyped_share + known
