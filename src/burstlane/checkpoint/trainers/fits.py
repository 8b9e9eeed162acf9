"""A location may hold several fits. This module decides which one a starting fit carries on.

Counting fits is not enough, as a script that starts again may skip those whose results it finds.
Comparing their traits is not enough either, as a script need not build a fit the same way twice.
Where neither settles it the fit trains afresh, which costs time but can't give a wrong result.
"""

from __future__ import annotations

import os
import uuid
from dataclasses import asdict, dataclass
from typing import Any

from burstlane.checkpoint.checkpointer import Checkpointer
from burstlane.checkpoint.errors import logger
from burstlane.checkpoint.format.layout import Summary, well_formed
from burstlane.checkpoint.restoring import Restoration, Restored
from burstlane.storage.manifests import ManifestLog

_PROCESS = uuid.uuid4().hex


def current_run() -> str:
    """Name this run of the script: a job's attempt, whatever processes it has, or this process."""
    if attempt := os.environ.get("BURSTLANE_ATTEMPT"):
        return f"{os.environ.get('BURSTLANE_CHECKPOINT_URL', '')}#{attempt}"
    return f"#{_PROCESS}-{os.getpid()}"


@dataclass
class TrainerFit:
    """Describes a fit, which is one call of a trainer, in each of that fit's manifests."""

    run: str  # The last that worked on it.
    position: int  # How many fits that run had finished before it.
    traits: dict[str, str]
    limits: list[float | None]  # The most epochs and steps.
    finished: bool = False

    @property
    def task(self) -> str:
        return self.run.rpartition("#")[0]


Saved = dict[str | None, TrainerFit | None]  # By name. Release 0.1.0 said nothing of its one fit.


def choose_name(fit: TrainerFit, saved: Saved) -> str | None:
    """Return the name of the saved fit that `fit` carries on, or else a name that is free."""
    known = {name: earlier for name, earlier in saved.items() if earlier}
    same = [
        name
        for name, earlier in known.items()
        if (earlier.traits, earlier.limits) == (fit.traits, fit.limits)
        if not (earlier.finished and earlier.run == fit.run)
    ]
    if same:
        return min(same, key=lambda name: known[name].position)
    if not known:
        return None
    for name, earlier in known.items():
        if earlier.position == fit.position and earlier.run != fit.run:
            if _is_carried_on(earlier, fit, alone=len(known) == 1):
                return name
            differing = [key for key in fit.traits if fit.traits[key] != earlier.traits.get(key)]
            logger.warning(
                "This fit starts afresh: the one saved in its place differs in its %s. If they "
                "are meant to be the same, give the callback a `name`.",
                ", ".join(differing or ["limits"]),
            )
            break
    return next(name for n in range(2, len(saved) + 3) if (name := f"fit-{n}") not in saved)


def _is_carried_on(earlier: TrainerFit, fit: TrainerFit, alone: bool) -> bool:
    """Say whether `fit` continues a fit from the same point of the script that differs from it."""
    if earlier.traits.get("model") != fit.traits["model"]:
        return False
    if not alone and earlier.traits.get("numbers") != fit.traits["numbers"]:
        return False  # Another trial of a search.
    # To take a finished fit for this one would skip the training, unless more is asked of it.
    another_job = not fit.task or fit.task != earlier.task
    return not earlier.finished or (another_job and earlier.limits != fit.limits)


class FitCheckpointer(Checkpointer):
    """Adds to `Checkpointer` what the trainers' callbacks need for one fit."""

    _chooses_its_name = True

    def begin(self, run: str, traits: dict[str, str], limits: list[float | None]) -> bool:
        """Choose this fit's series of checkpoints, and say whether it has any."""

        def choose() -> tuple[str | None, dict[str, Any], bool]:
            self._writer.fence.stop_earlier_attempts()
            saved = self._saved_fits()
            ended = sum(
                1
                for earlier in saved.values()
                if earlier and earlier.finished and earlier.run == run
            )
            fit = TrainerFit(run, ended, traits, limits)
            name = self._name or choose_name(fit, saved)
            return name, asdict(fit), name in saved

        self._name, self._fit, exists = self._ranks().from_leader(choose)
        return bool(exists)

    def finish(self, step: int, state: Any) -> None:
        """Save the fit's last state."""
        self._fit = {**(self._fit or {}), "finished": True}
        self.save(step, state)

    def restore_entry(self, key: str) -> Restored | None:
        """Read one entry of the newest checkpoint's state, and none of the rest."""
        return Restoration(self._store, self._ranks(), None, None, self._name, only=key).run()

    def told_to_stop(self) -> bool:
        """Say whether any rank has had a notice. Every rank must ask."""
        return self._ranks().any(self._stop.pending)[0]

    def from_each_rank(self, value: Any) -> list[Any]:
        return self._ranks().gather(lambda: value)

    def on_first_rank(self, work: Any) -> None:
        """Have rank 0 do some work, which the others wait for."""
        self._ranks().from_leader(work)

    def stop_without_saving(self) -> None:
        self.wait()
        raise self._interrupted()

    def _saved_fits(self) -> Saved:
        """Return the latest description of each fit in the location, the newest first."""
        saved: Saved = {}
        for manifest in ManifestLog(self._store, "").history():
            summary = Summary.of(manifest)
            if summary.name not in saved:
                with well_formed("The manifest"):
                    saved[summary.name] = TrainerFit(**summary.fit) if summary.fit else None
        return saved
