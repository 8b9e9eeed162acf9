"""Work may run only where its team may read its datasets and run its code."""

from dataclasses import replace

import pytest

from burstlane.model.config.config import Config
from burstlane.model.events import Configured, Submission
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.eligibility.pools import eligibility_for
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from tests.support.policy import Rehearsal, burst, fleet_of, home

DATASETS = {
    "claims": {
        "tier": "open",
        "teams": ["vision"],
        "view": "rows",
        "copies": {"home": "/d/claims"},
    },
    "rows": {"tier": "open", "view": "counts"},
    "counts": {"tier": "open"},
    "notes": {"tier": "open", "teams": ["vision"], "view": "words"},
    "words": {"tier": "open", "teams": ["vision", "speech"]},
    "public": {"tier": "open", "view": "notes"},
}


def refused(team, spec=None, isolation="none", **job):
    """Return the pools that are closed to it on grounds of access."""
    pools = {"home": home(isolation=isolation), "london": burst()}
    config = Config(pools=pools, teams={"vision": {}, "speech": {}}, datasets=DATASETS)
    plain = Submission("id", "name", team, WorkloadSpec(run="true", gpus=1, **spec or {}), 0)
    eligibility = eligibility_for(fleet_of(config), scheduling_class_of(replace(plain, **job)))
    return {option.pool for option in eligibility.refusals if option.reason == "access"}


@pytest.mark.parametrize(
    ("spec", "job"),
    [
        ({"datasets": ["claims"]}, {}),
        ({"datasets": ["rows"]}, {}),
        ({"datasets": ["counts"]}, {}),
        ({"datasets": ["notes"], "accept_views": True}, {}),
        ({"paths": ["/d"]}, {}),
        ({"paths": ["/d/claims/2026"]}, {}),
        ({}, {"inherited_datasets": ("claims",)}),
    ],
)
def test_every_way_to_a_dataset_is_closed_to_other_teams(spec, job):
    assert refused("speech", spec, **job) == {"home", "london"}
    assert refused("vision", spec, **job) == set()


def test_a_view_has_teams_of_its_own():
    assert refused("speech", {"datasets": ["words"], "paths": ["/d/claims-faq"]}) == set()
    assert refused("speech", {"datasets": ["public"], "accept_views": True}) == {"london"}


def test_a_local_pool_and_its_sandbox_take_members_only_with_isolation():
    assert refused("vision", trusted=False) == {"home", "london"}
    assert refused("vision", isolation="bubblewrap", trusted=False) == set()


def test_closing_a_dataset_to_a_team_stops_its_work():
    def config(*teams):
        datasets = {"claims": {"tier": "open", "teams": teams}}
        return {"pools": {"home": home(gpus="A100:2")}, "datasets": datasets}

    rehearsal = Rehearsal(**config("default"))
    rehearsal.submit("reads", datasets="claims", cpus=1)
    rehearsal.submit("other", datasets=[], cpus=1)
    rehearsal.happen(Configured, fleet_of(Config(**config())))
    assert (rehearsal.attempts["reads.0.1"].outcome, rehearsal.attempts["other.0.1"].outcome) == (
        "residency",
        None,
    )
    assert rehearsal.why("reads")["home", "owned"] == ("refused", "access")
