"""Lanes, tiers, latency classes and data decide which pools a workload may use."""

import pytest

from burstlane.model.config.config import Config
from burstlane.model.events import Configured, MemberExited
from burstlane.policy.scheduler.admission import NeverRunsError
from burstlane.policy.state import topics
from tests.support.policy import HOUR, Rehearsal, burst, fleet_of, home, offer

COUNTRIES = {"london": "GB", "paris": "FR", "zurich": "CH", "oslo": "NO", "nowhere": None}
POOLS = {"home": home()} | {name: burst(country=code) for name, code in COUNTRIES.items()}
EVERYWHERE = set(POOLS)


def allowed(spec, **config):
    rehearsal = Rehearsal(pools=POOLS, **config)
    rehearsal.submit("a", checkpoint="auto", **spec)
    return {pool for (pool, _), (verdict, _) in rehearsal.why("a").items() if verdict != "refused"}


@pytest.mark.parametrize(
    ("tier", "pools"),
    [
        ("open", EVERYWHERE),
        ("uk-or-eu", {"home", "london", "paris"}),
        ("uk-only", {"home", "london"}),
        ("on-prem", {"home"}),
        ("eea", {"paris", "oslo"}),
        ("vault", {"home", "zurich"}),
    ],
)
def test_tiers(tier, pools):
    tiers = {"eea": ["EEA"], "vault": {"pools": ["home", "zurich"]}}
    config = {"datasets": {"d": {"tier": tier}}, "tiers": tiers}
    if tier == "eea":  # Home is outside it, so the files have to be kept elsewhere.
        config["server"] = {"country": "FR"}
    assert allowed({"datasets": ["d"]}, **config) == pools


DATASETS = {"uk": {"tier": "uk-only"}, "eu": {"tier": "uk-or-eu"}, "web": {"tier": "open"}}


@pytest.mark.parametrize(
    ("spec", "teams", "pools"),
    [
        ({"datasets": ["web", "eu", "uk"]}, {}, {"home", "london"}),
        ({"datasets": []}, {}, EVERYWHERE),
        ({}, {}, {"home", "london"}),
        ({"tier": "open"}, {}, {"home", "london"}),
        ({}, {"x": {"default_tier": "open"}}, EVERYWHERE),
        ({"datasets": ["uk"], "tier": "open"}, {}, {"home", "london"}),
        ({"datasets": ["web"], "tier": "on-prem"}, {}, {"home"}),
        ({"datasets": [], "latency": "sensitive"}, {}, {"home", "london"}),
        ({"datasets": [], "latency": "critical"}, {}, {"home"}),
    ],
)
def test_the_strictest_rule_binds(spec, teams, pools):
    assert allowed(spec, datasets=DATASETS, teams=teams) == pools


def test_sensitive_work_stays_out_of_an_owned_pool_abroad():
    rehearsal = Rehearsal(pools={"home": home(), "annex": home(country="US")})
    rehearsal.submit("a", latency="sensitive")
    assert rehearsal.why("a")["annex", "owned"] == ("refused", "latency")


def test_a_server_outside_the_tier_rules_the_work_out():
    with pytest.raises(NeverRunsError, match="the server keeps its files, outside tier uk-only"):
        allowed({"datasets": ["uk"]}, datasets=DATASETS, server={"country": "US"})


@pytest.mark.parametrize(
    ("match", "hit", "miss"),
    [
        ({"team": "x"}, {"team": "x"}, {"team": "y"}),
        ({"type": ["sweep", "evaluation"]}, {"type": "evaluation"}, {}),
        ({"stage": "fine-tune", "kind": "job"}, {"stage": "fine-tune"}, {}),
        ({"latency": "tolerant"}, {}, {"latency": "sensitive"}),
        ({"tier": "uk-only"}, {"datasets": ["uk"]}, {}),
        ({"min_dataset_size": "1MB"}, {"datasets": ["big"]}, {"datasets": ["uk"]}),
        ({"max_dataset_size": "1kB"}, {"datasets": ["uk"]}, {"datasets": ["big"]}),
    ],
)
def test_the_first_lane_that_matches_wins(match, hit, miss):
    config = {
        "lanes": [
            {"name": "special", "match": match, "pools": ["home"]},
            {"name": "rest", "pools": ["home", "london"]},
        ],
        "teams": {"x": {}, "y": {}},
        "datasets": DATASETS | {"big": {"tier": "open", "size": "2MB"}},
    }
    assert allowed({"datasets": []} | hit, **config) == {"home"}
    assert allowed({"datasets": []} | miss, **config) == {"home", "london"}


def test_work_that_matches_no_lane_stays_on_owned_pools():
    lanes = [{"name": "sweeps", "match": {"type": "sweep"}, "pools": ["london"]}]
    assert allowed({}, lanes=lanes) == {"home"}


def with_data(size, lane=None, **dataset):
    dataset = {"tier": "open", "size": size, "copies": {"home": "/d"}} | dataset
    features = {"tier": "open", "size": "1GB", "copies": {"home": "/f"}}
    rehearsal = Rehearsal(
        datasets={"claims": dataset, "features": features},
        lanes=[{"name": "all", "pools": ["home", "london"]} | (lane or {})],
    )
    rehearsal.submit("filler", datasets=[], duration="2h", takes=2 * HOUR)
    return rehearsal


@pytest.mark.parametrize(
    ("size", "lane", "verdict"),
    [
        ("100GB", None, ("chosen", "cheapest")),
        ("2TB", None, ("refused", "transfer")),  # 4.4 h at 1 Gbit/s; home is free in 2
        ("100GB", {"max_transfer": "50GB"}, ("refused", "transfer")),
    ],
)
def test_data_stays_home_when_moving_it_gains_nothing(size, lane, verdict):
    rehearsal = with_data(size, lane)
    rehearsal.submit("a", datasets="claims")
    assert rehearsal.why("a")["london", "on-demand"] == verdict


def test_only_the_view_leaves():
    rehearsal = with_data("1GB", tier="on-prem", view="features")
    rehearsal.submit("strict", datasets="claims")
    rehearsal.submit("relaxed", datasets="claims", accept_views=True)
    assert rehearsal.why("strict")["london", "on-demand"] == ("refused", "residency")
    assert [staging.given for staging in rehearsal.attempts["relaxed.0.1"].stagings] == ["features"]
    assert set(rehearsal.state.facts[topics.COPIES].values) == {"london/features"}


def test_a_task_that_has_read_the_whole_dataset_may_not_leave_with_the_view():
    claims = {"tier": "on-prem", "copies": {"home": "/d"}, "view": "features"}
    rehearsal = Rehearsal(datasets={"claims": claims, "features": {"tier": "open"}})
    rehearsal.submit("a", datasets="claims", accept_views=True, checkpoint="auto")
    rehearsal.submit("pushy", datasets=[], priority=9, latency="critical")
    rehearsal.happen(MemberExited, "a.0.1", 0, None, "preempted")
    assert rehearsal.places("a") == [("home", "owned")]
    assert rehearsal.why("a")["london", "spot"] == ("refused", "residency")


@pytest.mark.parametrize("a_is_out", [False, True])
def test_m5_a_cheaper_region_loses_to_the_one_with_the_data(a_is_out):
    fast = {"bandwidth": "1000TB/s"}
    here = offer(spot=None, capacity=0 if a_is_out else None)
    rehearsal = Rehearsal(
        pools={
            "home": home(gpus=0),
            "a": burst(here, egress_per_gb=0.02, **fast),
            "b": burst(offer(spot=None, on_demand=2), **fast),
        },
        datasets={"d": {"tier": "open", "size": "500GB", "copies": {"a": "/d"}}},
    )
    rehearsal.submit("job", datasets="d", duration="2h", takes=2 * HOUR)
    costs = [rehearsal.option("job", pool, "on-demand").expected_cost / 1e6 for pool in "ab"]
    assert costs == pytest.approx([6, 14], abs=1e-4)
    assert rehearsal.places("job") == [("b" if a_is_out else "a", "on-demand")]
    assert rehearsal.spent(kind="transfer") == (10 if a_is_out else 0)


def test_tightening_a_tier_stops_the_work_that_now_breaks_it():
    rehearsal = with_data("1MB")
    rehearsal.submit("a", datasets="claims")
    data = rehearsal.config.model_dump(exclude_unset=True)
    data["datasets"]["claims"]["tier"] = "on-prem"
    rehearsal.happen(Configured, fleet_of(Config.model_validate(data)))
    assert rehearsal.attempts["a.0.1"].outcome == "residency"
    assert rehearsal.why("a")["london", "on-demand"] == ("refused", "residency")


def test_with_no_server_section_the_files_are_kept_where_the_local_pool_is():
    pools = {"home": home(country="US"), "london": burst()}
    with pytest.raises(NeverRunsError, match="london: residency: the server keeps its files"):
        Rehearsal(pools=pools).submit("rows", tier="uk-only")

    world = Rehearsal(pools=pools, server={"country": "GB"})
    world.submit("rows", tier="uk-only")
    assert world.places("rows") == [("london", "on-demand")]
