"""Each run has a gate in the store. Its supervisors and the server race for it, and one wins.

So a ticket that was withdrawn never runs, even if its engine is down or starts it a moment later.
"""

from typing import Literal

from burstlane.model.keys import run_key
from burstlane.storage.store import Store

Verdict = Literal["begun", "withdrawn"]


def settle(store: Store, run: str, verdict: Verdict) -> bool:
    """Try to set the gate, and say whether it holds `verdict`. A repeat gives the same answer."""
    key = f"{run_key(run)}/gate"
    return store.create(key, verdict.encode()) or store.get(key) == verdict.encode()


def is_settled(store: Store, run: str) -> bool:
    return store.exists(f"{run_key(run)}/gate")
