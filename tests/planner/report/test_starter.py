"""The config that a plan writes does what the plan says."""

import pytest

from burstlane.model.config.config import parse_config
from burstlane.planner.report.starter import as_config
from tests.support.plans import jobs, peaky, planned, series

ASSUME = """
country: GB
cloud_country: GB
tier: open
teams:
  vision: {checkpoint: yes, max_wait: 1h, data_size: 1.5GB, output_size: 1GB}
  "ml / speech: #1": {tier: uk-only}
  clinic: {tier: on-prem}
"""
HISTORY = jobs(peaky("vision") + peaky("ml / speech: #1", base=0) + peaky("clinic", base=0, peak=8))


def test_the_written_config_is_the_plan():
    plan = planned(HISTORY, ASSUME)
    config = parse_config(as_config(plan), "burstlane.yaml")
    home, cloud = config.pools.values()
    assert (home.nodes * home.gpus.number, home.country) == (plan.recommended.option.owned, "GB")
    assert cloud.max_gpus == plan.recommended.outcome.peak_rented_gpus
    assert (config.lanes[0].match.team, config.lanes[0].pools) == (("clinic",), ("home",))
    assert config.teams["ml-speech-1"].default_tier == "uk-only"
    assert (config.teams["clinic"].budget, config.datasets["vision"].size) == (0, 1.5e9)
    assert list(config.warnings()) == []

    again = planned(HISTORY, ASSUME, config)
    assert again.result("config").cost == pytest.approx(plan.recommended.cost, rel=0.01)
    assert again.result("config").outcome.unfinished_jobs == 0


def test_a_plan_not_to_burst_has_no_burst_pool():
    text = as_config(planned(series([12] * 9)))
    assert list(parse_config(text, "burstlane.yaml").pools) == ["home"]
    assert "rounded up to whole nodes" in " ".join(text.replace("#", "").split())


def test_teams_that_would_share_a_name_are_kept_apart():
    rows = [row for team in ("a b", "a-b", "A_B", "研究") for row in peaky(team, days=2)]
    config = parse_config(as_config(planned(jobs(rows), data_size="1GB")), "burstlane.yaml")
    assert len(config.teams) == 4
