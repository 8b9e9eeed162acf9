"""This module shows what burstlane is doing with a job in the job's admin comment."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from burstlane.engines.slurm.commands import SlurmCommands
from burstlane.engines.slurm.jobs import SlurmJob, change_job, list_jobs
from burstlane.engines.slurm.listing import SlurmListing

MAX_NOTE_CHARS = 500
# Each change is a command, so a look makes only this many. An array's waiting tasks count once.
_MAX_CHANGES = 10
_MAX_TASKS_AT_ONCE = 5_000


def outdated_notes(listing: SlurmListing, notes: Mapping[str, str]) -> dict[str, str]:
    """Return the first few notes that their jobs do not show yet."""
    found: dict[str, str] = {}
    groups: set[str] = set()
    for name, words in notes.items():
        job = listing.by_id.get(name)
        if job is None or job.admin.note == (note := _printable(words)):
            continue
        if not (job.waiting or job.admin.note or job.admin.mark):
            continue  # It has started, and has nothing to correct.
        groups.add(job.array or job.id)
        if len(groups) > _MAX_CHANGES or len(found) >= _MAX_TASKS_AT_ONCE:
            break
        found[name] = note
    return found


def write_notes(
    commands: SlurmCommands, notes: Mapping[str, str], waited_freely: Collection[str]
) -> None:
    """Put the notes on their jobs, which are read afresh so that no mark is lost."""
    parents = dict.fromkeys(name.partition("_")[0] for name in notes)
    alike: defaultdict[tuple[str, str], list[SlurmJob]] = defaultdict(list)
    for job in list_jobs(commands, f"--jobs={','.join(parents)}"):
        if job.id in notes and not job.ended:
            # From now on, a hold on a job that waited freely is its owner's and not a mark.
            was_free = job.id in waited_freely or not job.held
            plain = job.admin.plain or (was_free and not job.mark)
            comment = job.admin._replace(note=notes[job.id], plain=plain)
            alike[job.array or job.id, str(comment)].append(job)
    for (name, text), jobs in list(alike.items())[: 2 * _MAX_CHANGES]:
        tasks = ",".join(job.id.partition("_")[2] for job in jobs)
        change_job(
            commands,
            *("update", f"JobId={name}_[{tasks}]" if tasks else f"JobId={name}"),
            f"AdminComment={text}",
            unless=["already finished", "Invalid job id"],
        )


def _printable(words: str) -> str:
    """Return the words on one line of ASCII, since they may quote what a user wrote."""
    if not (words.isascii() and words.isprintable()):
        words = "".join(char if char.isprintable() else " " for char in words)
        words = words.replace("£", "GBP ").replace("€", "EUR ").encode("ascii", "replace").decode()
    return words[:MAX_NOTE_CHARS].strip()
