"""Shows how a replica's start was spent, and names the phase to shorten."""

from collections.abc import Sequence

from burstlane.model.units import format_duration
from burstlane.policy.state.records import Attempt

_REMEDIES = {
    "node": "Raise `warm` to keep rented replicas ready, or list known spikes in `schedule`.",
    "launch": "The pool's engine took this long to start it.",
    "image": "Use a smaller image, from a registry in the pool's region.",
    "code": "Leave large files out of the folder, and name them under `inputs`.",
    "weights": "Keep them in a bucket in the pool's region, or use smaller ones.",
    "packages": "Put them in the image, or name fewer.",
    "setup": "Move its downloads to `inputs` and `requirements`, which are fetched side by side.",
    "load": "If the command downloads its model, name that under `inputs`. Or keep one `warm`.",
}


def start_phases(attempt: Attempt) -> dict[str, float]:
    """Return the seconds of each phase that a replica has been through, in their order."""
    phases = dict(attempt.start_phases)
    if phases and attempt.url and attempt.ready_at is not None and attempt.running_at is not None:
        phases["load"] = max(attempt.ready_at - attempt.running_at, 0)
    return {name: round(phases[name], 1) for name in _REMEDIES if name in phases}


def start_advice(attempts: Sequence[Attempt]) -> str | None:
    """Name the longest phase of the latest start. One on a rented node counts first."""
    ready = [attempt for attempt in attempts if attempt.ready_at and attempt.start_phases]
    if not ready:
        return None
    phases = start_phases(max(ready, key=lambda one: (one.market != "owned", one.ready_at)))
    longest = max(phases, key=phases.__getitem__)
    took = format_duration(phases[longest])
    return f"The phase to shorten is `{longest}`, which took {took}. {_REMEDIES[longest]}"
