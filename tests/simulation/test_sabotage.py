"""Each promise is broken on purpose, in the product, and the simulation has to notice."""

from dataclasses import replace

import pytest

from burstlane.control import controller
from burstlane.control.act import actor
from burstlane.control.observe import engines
from burstlane.model.config.config import Config
from burstlane.policy.money.kept_rooms import KeptRooms
from burstlane.policy.scheduler import selection
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state import records
from burstlane.policy.state.rules import FleetRules
from burstlane.policy.state.state import State
from burstlane.policy.transitions import attempts as attempt_changes
from burstlane.policy.transitions import nodes
from burstlane.storage.manifests import ManifestLog
from tests.simulation.promises import BrokenPromiseError
from tests.simulation.scenario import has_a_delay_cost

pytestmark = pytest.mark.simulation


def ignore_tiers(patch):
    patch(Config, "tiers_broken", lambda *_: ())


def leave_booting_nodes_out_of_the_cap(patch):
    patch(Snapshot, "rented", lambda *_: (0, 0))


def ignore_quotas(patch):
    patch(Snapshot, "within_quota", lambda *_: True)


def ignore_budgets(patch):
    patch(FleetRules, "limits", lambda *_: ())


def forget_bookings_in_a_restart(patch):
    def reindex(state, fleet=None):
        real(state, fleet)
        attempts = [attempt for attempt in state.attempts.values() if attempt.market == "owned"]
        for attempt in attempts:
            attempt.slots = tuple(
                slot._replace(devices=(), millicpus=0, memory=0) for slot in attempt.slots
            )
        real(state)

    real = State.reindex
    patch(State, "reindex", reindex)


def run_a_finished_task_again(patch):
    def succeed(state, workload, task, attempt, at):
        state.enqueue(task) if task.attempts == 1 else real(state, workload, task, attempt, at)

    real = attempt_changes._succeed
    patch(attempt_changes, "_succeed", succeed)


def empty_the_inbox_before_the_commit(patch):
    def commit(self, state, letters):
        with self._database.writing() as connection:
            self._inbox.remove(connection, letters)
        return real(self, state, letters)

    real = controller.Controller._commit
    patch(controller.Controller, "_commit", commit)


def take_a_stopped_exit_for_success(patch):
    patch(records.Exit, "clean", property(lambda result: result.code == 0))


def let_an_old_attempt_commit(patch):
    patch(ManifestLog, "check", lambda *_: None)


def restore_the_checkpoint_before_the_newest(patch):
    real = ManifestLog.history
    patch(ManifestLog, "history", lambda log: real(log)[1:])


def leave_rented_nodes_in_the_cluster(patch):
    clear_up = engines.Surveyor._clear_up

    def overlook_nodes(surveyor, engine, survey, records):
        clear_up(surveyor, engine, replace(survey, rented={}), records)

    patch(engines.Surveyor, "_clear_up", overlook_nodes)


def never_stop_an_attempt(patch):
    patch(actor.Actor, "_stop", lambda *_: list)


def book_until_the_lease_ends(patch):
    def gone(state, node, event):
        return real(state, node, replace(event, at=node.lease_end))

    real = nodes._billed_until
    patch(nodes, "_billed_until", gone)


def wait_for_ever(patch):
    patch(selection, "_priced_trigger", lambda *_: None)


def keep_no_room_for_a_paused_job(patch):
    patch(KeptRooms, "under_cap", lambda *_: (0, 0))


def find_every_cap_full(patch):
    patch(Snapshot, "within_cap", lambda snapshot, *_: not snapshot.state.rules.prices_waits)


def pause_without_a_save(patch):
    def ask_to_save(state, clearing, at):
        real(state, clearing, at)
        for name in clearing.victims:
            state.attempts.edit(state.attempts[name]).save_asked_at = None

    real = attempt_changes.ask_to_save
    patch(attempt_changes, "ask_to_save", ask_to_save)


@pytest.mark.parametrize(
    ("promise", "words", "sabotage", "faults"),
    [
        (1, " is on ", ignore_tiers, []),
        (2, "GPUs are rented", leave_booting_nodes_out_of_the_cap, []),
        (2, "may hold", ignore_quotas, []),
        (2, "may come to spend", ignore_budgets, []),
        (3, "is booked twice", forget_bookings_in_a_restart, ["crash"]),
        (3, "has 2 results", run_a_finished_task_again, []),
        (4, "were accepted, and are gone", empty_the_inbox_before_the_commit, ["commit fails"]),
        (4, "did not finish", take_a_stopped_exit_for_success, ["zone reclaimed", "preempted"]),
        (4, "wrote over", let_an_old_attempt_commit, ["partition"]),
        (4, "found .* saved", restore_the_checkpoint_before_the_newest, ["owned node lost"]),
        (5, r"\(cluster\)", leave_rented_nodes_in_the_cluster, []),
        (5, "these are left", never_stop_an_attempt, []),
        (6, "and billed at", book_until_the_lease_ends, []),
        (7, "by choice", wait_for_ever, []),
        (7, "since it was paused", keep_no_room_for_a_paused_job, []),
        (7, "nothing is rented", find_every_cap_full, []),
        (7, "is paused unsaved", pause_without_a_save, []),
    ],
)
def test_a_broken_promise_is_caught(bench, monkeypatch, promise, words, sabotage, faults):
    sabotage(monkeypatch.setattr)
    seeds = filter(has_a_delay_cost, range(600)) if promise == 7 else range(200)
    with pytest.raises(BrokenPromiseError, match=f"promise {promise} .*{words}") as caught:
        for seed in seeds:
            try:
                bench.run(seed, only=faults)
            except BrokenPromiseError as broken:
                # With some seeds, the same bug breaks another promise first.
                if str(broken).startswith(f"promise {promise} "):
                    raise
    assert caught.value.__notes__[0].endswith(f"--show {seed}")
