"""These tests cover how a workload file becomes submissions."""

import itertools

from burstlane.model.config.config import Config
from burstlane.operations.intake.submissions import Code, make_jobs, read_stages
from tests.support.policy import fleet_of, home

PIPELINE = """
{name: last, run: x, after: middle, duration: 1h, deadline: 4h, datasets: []}
---
{name: first, run: x, duration: 2h, datasets: [claims]}
---
{name: middle, run: x, after: first, duration: 2h, deadline: 5h, datasets: []}
"""


def test_a_stage_inherits_the_tiers_and_the_time_of_all_those_before_it():
    config = Config(pools={"home": home()}, datasets={"claims": {"tier": "uk-only"}})
    stages, ids = read_stages(PIPELINE, "p.yaml", config), map(str, itertools.count())
    first, middle, last = make_jobs(stages, fleet_of(config), Code(None), 0, ids.__next__, None)
    assert (middle.after, last.after) == ((first.id,), (middle.id,))
    assert (last.inherited_tiers, last.inherited_datasets) == (("uk-only",), ("claims",))
    assert middle.warnings == ()
    assert "it needs 5h and has 4h" in last.warnings[0]
