"""A restore chooses the newest checkpoint that every rank can read whole."""

from dataclasses import dataclass, field
from typing import Any

from burstlane.checkpoint.errors import DamagedCheckpointError, logger
from burstlane.checkpoint.format.layout import Chunk, Summary, well_formed
from burstlane.checkpoint.job.ranks import Ranks
from burstlane.checkpoint.readers.reader import Reader
from burstlane.checkpoint.readers.rebuilder import Rebuilder, check_fillable
from burstlane.checkpoint.readers.slots import Slots
from burstlane.checkpoint.state import rng
from burstlane.model.errors import NotFoundError
from burstlane.storage.manifests import Manifest, ManifestLog
from burstlane.storage.store import Store


@dataclass(frozen=True)
class Restored:
    """Holds the step and the state of a checkpoint that was restored."""

    step: int
    state: Any = field(repr=False)
    _rng: dict[str, Any] | None = field(repr=False)

    def restore_rng(self) -> None:
        """Wind the global generators of Python, NumPy and PyTorch back to the time of the save."""
        if self._rng:
            with well_formed("The saved state of the random number generators"):
                rng.restore_global(self._rng)


class Restoration:
    """Carries out one call of `restore`, and notes which stored data is sound or damaged."""

    def __init__(
        self,
        store: Store,
        ranks: Ranks,
        into: Any,
        step: int | None,
        name: str | None,
        only: str | None = None,
    ) -> None:
        """With `only`, just that entry of the saved dict is read."""
        self.verified: list[Chunk] = []
        self.damaged: set[int] = set()
        self._store = store
        self._log = ManifestLog(store, "")
        self._ranks = ranks
        self._into = into
        self._step = step
        self._name = name
        self._only = only

    def run(self) -> Restored | None:
        """Restore the newest matching checkpoint, falling back past those that are damaged."""
        problems: list[str] = []
        while True:
            # The log is read anew each time: what looks like damage may be a live writer's tidying.
            found, unreadable = self._ranks.from_leader(self._next_candidate)
            for sequence in set(unreadable) - self.damaged:
                self.damaged.add(sequence)
                self._report(problems, f"entry {sequence} of the log", "It fails its checksum.")
            if found is None:
                return self._nothing_left(problems)
            manifest = Manifest(**found)
            try:
                return self._restore(manifest)
            except DamagedCheckpointError as error:
                self.damaged.add(manifest.sequence)
                self._report(problems, f"step {manifest.body.get('step')}", str(error))

    def _next_candidate(self) -> tuple[dict[str, Any] | None, list[int]]:
        """Return the next manifest to try, and the unreadable log entries that are newer."""
        history, unreadable = self._log.survey()
        for manifest in history:
            wanted = self._step in (None, manifest.body.get("step"))
            wanted = wanted and manifest.body.get("name") == self._name
            if wanted and manifest.sequence not in self.damaged:
                return vars(manifest), [entry for entry in unreadable if entry > manifest.sequence]
        return None, unreadable

    def _restore(self, manifest: Manifest) -> Restored:
        """Check on every rank that the checkpoint fits, read its arrays, and build the state."""
        reader = Reader(self._store, Summary.of(manifest))
        rank, saved_ranks = self._ranks.rank, len(reader.summary.parts)
        resized = saved_ranks != self._ranks.size
        finishers = []
        slots = [Slots(reader, 0 if resized else rank)]

        def plan() -> None:
            """Check that the saved tree fits the live state, and note where each array goes."""
            with well_formed("The saved state"):
                check_fillable(self._into)
                state = reader.part(0 if resized else rank).state
                if self._only:
                    state = {
                        **state,
                        "value": [pair for pair in state["value"] if pair[0] == self._only],
                    }
                finishers.append(Rebuilder(slots[0]).plan(state, self._into))
                if rank < saved_ranks:  # A rank that is new keeps the generators it has.
                    slots.append(Slots(reader, rank))
                    finishers.append(Rebuilder(slots[1]).plan(reader.part(rank).rng))
            if resized and rank == 0 and not self._only:
                _warn_of_resizing(reader, self._ranks.size)

        def fill() -> None:
            with well_formed("A saved array"):
                for rank_slots in slots:
                    rank_slots.fill()

        self._ranks.gather(plan)
        self._ranks.gather(fill)
        self.verified = reader.verified
        state, *generators = (finish() for finish in finishers)
        return Restored(reader.summary.step, state, generators[0] if generators else None)

    def _report(self, problems: list[str], what: str, why: str) -> None:
        problems.append(f"{what}: {why}")
        if self._ranks.rank == 0:
            logger.warning(
                "The checkpoint of %s in %s is damaged. %s Falling back to the one before.",
                *(what, self._store.url, why),
            )

    def _nothing_left(self, problems: list[str]) -> Restored | None:
        """Return None if nothing was ever saved, and otherwise raise why nothing is restored."""
        if problems:
            raise DamagedCheckpointError(
                f"No checkpoint in {self._store.url} can be read ({' '.join(problems[:5])}) "
                "To start from nothing, empty that location or use another."
            )
        if self._step is not None:
            raise NotFoundError(
                f"There is no checkpoint of step {self._step} in {self._store.url}. "
                "`burstlane checkpoints ls` shows the steps that are kept."
            )
        return None


def _warn_of_resizing(reader: Reader, ranks: int) -> None:
    """Warn of state that differed between ranks, and is lost as their number has changed."""
    first, *others = reader.parts()

    def content(records: dict[str, Any], name: str) -> list[str] | None:
        return [chunk.checksum for chunk in records[name].chunks] if name in records else None

    differing = [
        name
        for name, record in first.arrays.items()
        if record.group is None and not name.startswith("<rng>")
        if any(content(part.arrays, name) != content(first.arrays, name) for part in others)
    ]
    if any(part.state != first.state for part in others):
        differing.append("plain values")
    if differing:
        logger.warning(
            "Saved on %d ranks and restored on %d. Every rank gets rank 0's copy of what differed "
            "between them: %s%s.",
            *(len(others) + 1, ranks, ", ".join(differing[:5]), ", ..." * (len(differing) > 5)),
        )
