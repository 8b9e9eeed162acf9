"""Books the bytes that leave a cloud for home, by their real size.

A direct pool with no bucket sends every checkpoint, log and output through the server, which counts
them. In any other pool they stay in the cloud, and outputs are paid for once, when stored.
"""

from dataclasses import replace

from burstlane.model.calendar import month_of
from burstlane.model.events import BytesSentHome, MemberExited
from burstlane.policy.eligibility.data_paths import sends_home
from burstlane.policy.eligibility.payers import payer_of
from burstlane.policy.money import metering
from burstlane.policy.money.estimates import cost_of_sending_home
from burstlane.policy.money.funds import Funds
from burstlane.policy.money.remote_transfers import cost_of_sending
from burstlane.policy.state.journal import LedgerEntry
from burstlane.policy.state.records import Attempt
from burstlane.policy.state.state import State
from burstlane.policy.transitions.workloads import request_stop, warn

_CANNOT_PAY = (
    "It was stopped because the budget can't pay for sending more of its checkpoints home. "
    "Raise the budget, save less often, or give the pool a `store`."
)


def bytes_sent_home(state: State, event: BytesSentHome) -> None:
    """Book the bytes, and stop the attempt if the budget can't pay for more of its checkpoints."""
    config, attempt = state.fleet.config, state.attempts.get(event.attempt)
    cost = cost_of_sending_home(config, event.size, event.pool) if event.pool in config.pools else 0
    if attempt is None:
        return _book_after_the_end(state, event, cost)
    about = {"amount": cost, "part": event.part, "size": event.size}
    metering.book_attempt(state, attempt, event.at, "transfer", **about)
    state.attempts.edit(attempt).egress_cost = max(attempt.egress_cost - cost, 0)
    workload = state.workloads[attempt.workload]
    if event.part == "checkpoint" and cost and attempt.stop_reason is None:
        tightest = Funds(state, event.at).tightest(payer_of(workload.job), ())
        if tightest and tightest.left < 0:  # What is still held pays for its last save.
            warn(state, workload, _CANNOT_PAY, event.at)
            request_stop(state, attempt, "lease", event.at)
    return None


def book_outputs(state: State, attempt: Attempt, event: MemberExited) -> None:
    """Book what a member stored, whatever its outcome, in place of the size that was declared."""
    config, destination = state.fleet.config, state.workloads[attempt.workload].job.destination
    size = (event.output_bytes or 0) if attempt.exits[event.rank].clean else 0
    if sending := cost_of_sending(config, destination, attempt.pool, size):
        about = {"amount": sending, "part": "outputs", "size": size}
        metering.book_attempt(state, attempt, event.at, "transfer", **about)
    if attempt.market == "owned" or event.output_bytes is None or sends_home(config, attempt.pool):
        return
    state.attempts.edit(attempt).egress_cost = 0
    if cost := cost_of_sending_home(config, event.output_bytes, attempt.pool):
        metering.book_transfer(state, attempt, event.at, "outputs", event.output_bytes, cost)


def _book_after_the_end(state: State, event: BytesSentHome, cost: int) -> None:
    """Book the last bytes of an attempt whose node was lost, which are reported late."""
    month = month_of(event.at, state.fleet.config.time_zone)[0]
    name = event.attempt.partition(".")[0]
    entry = LedgerEntry(event.at, month, "transfer", event.team, event.pool, event.market, cost)
    entry = replace(entry, workload=name, attempt=event.attempt, start=event.at, type=event.type)
    payer = None
    if workload := state.workloads.get(name):
        state.workloads.edit(workload).cost += cost
        payer = payer_of(workload.job)
    metering.book(state, replace(entry, part=event.part, size=event.size), payer)
