"""Every refusal has its words, and a decision is summed up in a sentence."""

from pathlib import Path
from typing import get_args

import pytest

from burstlane.model.reasons import RefusalReason
from burstlane.model.workload.spec import Kind
from burstlane.policy.eligibility.traits import TRAITS
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.explain import REFUSAL_CLAUSES
from tests.support.policy import HOUR, Rehearsal, burst, home


def test_every_refusal_code_has_a_clause_for_the_summary():
    assert set(REFUSAL_CLAUSES) == set(get_args(RefusalReason))


def test_every_kind_of_workload_has_its_traits():
    assert set(TRAITS) == set(get_args(get_args(Kind)[0]))


def test_every_obstacle_and_effect_in_the_table_is_used():
    table = Path(obstacles.__file__)
    others = [path for path in table.parents[1].rglob("*.py") if path != table]
    code = "".join(path.read_text() for path in others)
    rows = [name for name, row in vars(obstacles).items() if isinstance(row, obstacles.Obstacle)]
    assert [name for name in rows if f"obstacles.{name}" not in code] == []
    assert [effect for effect in get_args(obstacles.Effect) if f'"{effect}"' not in code] == []


@pytest.mark.parametrize(
    ("config", "spec", "summary"),
    [
        (
            {"pools": {"home": home()}},
            {},
            "It waits because there is no free capacity for it in home.",
        ),
        (
            {"pools": {"home": home(), "london": burst(), "leeds": burst()}},
            {"tier": "on-prem"},
            "It waits because there is no free capacity for it in home, "
            "and its data may not go to london or leeds.",
        ),
        (
            {"teams": {"x": {"budget": 1}}},
            {"duration": "9h"},
            "It waits because there is no free capacity for it in home, spot in london is too "
            "risky for it, and the budget does not cover running it in london.",
        ),
        (
            {},
            {"duration": "1h"},
            "It bursts to london (on-demand) because home has no capacity for it and the lane's "
            "wait is over. It should cost $3.00.",
        ),
    ],
)
def test_a_decision_is_summed_up_in_a_sentence(config, spec, summary):
    rehearsal = Rehearsal(**config)
    rehearsal.submit("first", takes=10 * HOUR)
    rehearsal.submit("second", **spec)
    assert rehearsal.workloads["first"].decision.summary.startswith("It runs at home")
    assert rehearsal.workloads["second"].decision.summary == summary
