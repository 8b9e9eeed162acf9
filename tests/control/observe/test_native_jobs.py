"""Jobs that people submit straight to a cluster are adopted if marked, and else at most
observed.
"""

import pytest

from burstlane.books.costs import cost_report
from burstlane.books.reader import Books
from burstlane.model import events
from burstlane.policy.scheduler.admission import NeverRunsError
from burstlane.policy.state import topics
from tests.support.clusters import ClusterSimulation, cluster, joining
from tests.support.policy import HOUR

TEAMS = {"vision": {}, "speech": {}}


@pytest.fixture
def make(tmp_path):
    def make(busy_for=0, **config):
        pools = {"home": cluster(gpu_hour_cost=36), "london": joining()}
        world = ClusterSimulation(tmp_path, **{"teams": TEAMS, "pools": pools} | config)
        if busy_for:
            world.cluster.submit("theirs", takes=busy_for, team="speech")
        world.run()
        return world

    return make


def hold(world, takes=100, team="vision", **keys):
    job = world.cluster.submit("train", 1, takes, team=team, keys=keys, held=True)
    world.run(5)
    return job


def costs(world):
    with world.database.reading() as connection:
        return cost_report(Books(connection, world.controller.state.fleet, world.clock.now()), None)


def test_a_held_job_is_released_at_home_and_booked_to_its_team(make):
    world = make()
    hold(world)
    world.run(120)
    job = world.workload("train").job
    assert (job.team, job.user) == ("vision", "alice")
    assert world.places("train") == [(1, "home", "succeeded")]
    assert float(costs(world)["by_team"]["vision"]) == pytest.approx(1, abs=0.06)
    assert not world.controller.state.facts[topics.ADOPTIONS].values


def test_it_bursts_is_held_again_when_its_node_dies_and_is_adopted_once(make):
    world = make(busy_for=HOUR)
    job = hold(world)
    world.run(140)
    world.restart()
    world.cluster.lose(job.nodes[0])
    world.run(260)
    assert world.places("train") == [(1, "london", "lost"), (2, "london", "succeeded")]
    assert float(costs(world)["burst_by_team"]["vision"]) > 0
    assert sum("is job train of alice" in line for line in world.audit()) == 1


def test_its_tier_keeps_it_at_home(make):
    world = make(busy_for=HOUR, datasets={"claims": {"tier": "on-prem"}})
    hold(world, datasets="claims")
    assert world.why("train")["london", "on-demand"] == "residency"
    assert (world.cluster.queued(), world.cloud.vms) == (["train"], {})


def test_it_stays_in_its_own_cluster(make):
    world = make(busy_for=HOUR, pools={"home": cluster(), "other": cluster()})
    hold(world)
    assert (world.why("train")["other", "owned"], world.cluster.queued()) == ("no-fit", ["train"])


def test_its_account_outranks_the_team_in_its_mark(make):
    world = make()
    world.cluster.submit("a", 1, team="vision", keys={"team": "speech"}, held=True)
    world.cluster.submit("b", 1, team="general", keys={"team": "speech"}, held=True)
    world.run(5)
    assert [world.workload(name).job.team for name in "ab"] == ["vision", "speech"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"team": "visoin"}, "there is no team 'visoin'. Did you mean `vision`?"),
        ({"datasets": "claims"}, "there is no dataset 'claims'"),
        ({"run": "id"}, "'run' is not a key for a mark"),
        ({"stage": "prod"}, "stage: 'prod' is not a choice here"),
        ({"paths": "/nowhere"}, "can never run"),
    ],
)
def test_a_job_with_a_bad_mark_stays_held_and_the_reason_is_given_once(make, keys, words):
    world = make()
    job = world.cluster.submit("train", 1, team=None if "team" in keys else "vision", held=True)
    job.keys = keys
    world.run(30)
    [line] = [line for line in world.audit() if "stays held" in line]
    assert words in line
    assert job.held and not job.ending


@pytest.mark.parametrize("busy_for", [0, HOUR], ids=["running", "queued"])
def test_cancelling_either_the_workload_or_the_job_ends_both(make, busy_for):
    world = make(busy_for=busy_for)
    job = hold(world)
    world.tell(events.CancelRequested, world.workload("train").job.id)
    world.run(20)
    assert (job.ending, world.workload("train").state) == ({"stopped": "cancelled"}, "cancelled")

    world.cluster.jobs.remove(job)
    world.run(10)
    world.cluster.end(hold(world), stopped="cancelled")
    world.run(10)
    assert (world.workload("train").state, world.cloud.live()) == ("cancelled", [])
    assert not world.controller.state.workloads


def test_a_job_that_its_owner_releases_by_hand_is_let_go(make):
    world = make(teams={"vision": {"gpu_quota": 1}})
    world.submit("first", team="vision")
    job = hold(world)
    job.held = False
    world.run(40)
    assert world.workload("train").message == "its owner ended or released it in the cluster"
    assert job.running


def test_observing_meters_and_says_what_would_have_been_done_and_changes_nothing(make):
    lanes = [{"name": "all", "pools": ["home", "london"], "max_wait": "2m"}]
    world = make(busy_for=200, mode="observe", lanes=lanes)
    world.cluster.submit("waits", 1, 100, team="vision")
    held = hold(world)
    world.run(110)
    assert not any("If enforced" in line for line in world.audit())
    world.restart()
    world.run(200)

    [line] = [line for line in world.audit() if "If enforced" in line]
    assert line.startswith("waits (job waits) has waited 2m. If enforced: It bursts to london")
    by_team = costs(world)["by_team"]
    assert (float(by_team["speech"]), float(by_team["vision"])) == (4, 1)
    assert (world.cluster.changes, world.cloud.vms, held.held) == ([], {}, True)


def test_time_in_which_the_cluster_was_not_seen_is_not_charged_in_full(make):
    world = make(busy_for=200, mode="observe")
    world.cluster.down = True
    world.run(HOUR, tick=600)
    world.cluster.down = False
    world.run(5)
    assert float(costs(world)["by_team"]["speech"]) == 2.4


def test_enforcement_is_switched_on_team_by_team(make):
    world = make(mode="observe", teams=TEAMS | {"vision": {"mode": "enforce"}})
    hold(world)
    other = world.cluster.submit("other", 1, team="speech", keys={}, held=True)
    world.run(10)
    assert (world.workload("train").state, other.held) == ("running", True)
    with pytest.raises(NeverRunsError, match="'speech' is only observed"):
        world.submit("job", team="speech")


def test_observing_sums_up_what_enforcing_would_have_cost_and_saved(make):
    lanes = [{"name": "all", "pools": ["home", "london"], "max_wait": "2m"}]
    world = make(busy_for=600, mode="observe", lanes=lanes)
    world.cluster.submit("waits", 1, 100, team="vision")
    world.run(720)
    # It would have booted from 120 s to 240 s at $3 an hour, and it started at home at 600 s.
    would = costs(world)["if_enforced"]["vision"]
    assert (would["jobs"], would["over_budget"]) == (1, 0)
    assert float(would["cost"]) == pytest.approx(3 * (120 + 100) / HOUR, rel=0.05)
    assert would["wait_saved_hours"] * HOUR == pytest.approx(360, abs=10)
