"""Which pools are direct, and where work may go because of it."""

import json
from dataclasses import replace

import pytest

from burstlane.clouds.sandbox.market import SandboxMarket
from burstlane.model.config.config import parse_config
from burstlane.model.errors import InputError
from burstlane.model.events import Submission
from burstlane.model.fleet import Fleet
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.eligibility.pools import eligibility_for
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from tests.bridge.test_enrolment import Booting

LOCAL, SLURM = {"engine": "local"}, {"engine": "slurm"}
AWS = {"cloud": "aws", "region": "eu-west-2", "max_gpus": 8}
OFFER = {"type": "a", "cpus": 1, "spot": 1, "on_demand": 2}
SANDBOX = {"cloud": "sandbox", "max_gpus": 8, "offers": [OFFER]}


def config_of(**pools):
    return parse_config(json.dumps({"pools": pools}), "burstlane.yaml")


@pytest.mark.parametrize(
    ("home", "burst", "engine_pool", "on_server"),
    [
        (LOCAL, AWS, "burst", False),
        (SLURM, AWS, "burst", False),
        (SLURM, AWS | {"joins": "home"}, "home", False),
        (LOCAL, SANDBOX, "home", True),
        (SLURM, SANDBOX, "burst", True),
    ],
)
def test_a_pool_with_no_joins_needs_no_cluster(home, burst, engine_pool, on_server):
    config = config_of(home=home, burst=burst)
    assert config.engine_pool("burst") == engine_pool
    assert config.runs_on_server("burst") is on_server
    assert config.home_of("burst") == "home"


@pytest.mark.parametrize(
    ("keys", "public_address", "via"),
    [
        ({}, True, "public"),
        ({"public_address": False}, False, "private"),
        ({"ssh": {"via": "private"}}, False, "private"),
        ({"ssh": {"via": "private"}, "public_address": True}, True, "private"),
        ({"ssh": {"proxy_command": "ssh -W %h:%p bastion"}}, False, "private"),
    ],
)
def test_a_node_has_a_public_address_only_if_it_needs_one(keys, public_address, via):
    pool = config_of(home=LOCAL, burst=AWS | keys).pools["burst"]
    assert (pool.public_address, pool.ssh_via) == (public_address, via)


@pytest.mark.parametrize(
    ("home", "keys", "problem"),
    [
        (LOCAL, {"joins": "home"}, "Remove this key, for direct nodes"),
        (SLURM, {"joins": "home", "ssh": {"via": "private"}}, "only for a pool with no `joins`"),
        (SLURM, {"joins": "home", "node_setup": "true"}, "only for a pool with no `joins`"),
        (LOCAL, {"ssh": {"via": "bridge"}}, "needs a `bridge.endpoint`"),
        (LOCAL, {"ssh": {"via": "public"}, "public_address": False}, "needs a public address"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(home, keys, problem):
    with pytest.raises(InputError, match=problem):
        config_of(home=home, burst=AWS | keys)


def places_for(home, **job):
    """Return why each pool refuses a job with these fields, or None where it does not."""
    config = config_of(home=home, burst=AWS)
    offers = SandboxMarket("burst", config_of(home=LOCAL, burst=SANDBOX).pools["burst"]).offers()
    spec = WorkloadSpec.model_validate({"run": "true"} | job.pop("spec", {}))
    fleet = Fleet(config, {"home": ()}, {"burst": offers})
    route = eligibility_for(
        fleet, scheduling_class_of(Submission("a", "a", "default", spec, 0, **job))
    )
    return dict.fromkeys(config.pools) | {
        refusal.pool: refusal.detail for refusal in route.refusals
    }


def test_a_native_job_is_told_why_it_stays_off_direct_nodes():
    refusal = places_for(SLURM, adopted=("home", "17"))["burst"]
    assert "native job" in refusal
    assert "`joins`" in refusal


def test_a_member_and_an_image_may_go_to_a_direct_node_from_a_laptop():
    places = places_for(LOCAL, spec={"image": "python:3.12"}, trusted=False)
    assert "only an admin" in places["home"]
    assert places["burst"] is None


@pytest.mark.parametrize(
    ("before", "after", "fix"),
    [({"joins": "home"}, {}, "Add `joins`"), ({}, {"joins": "home"}, "Remove that key")],
)
def test_a_server_does_not_start_with_a_config_that_mistakes_a_live_node(
    tmp_path, before, after, fix
):
    world = Booting(tmp_path)
    world.grant(config=config_of(home=SLURM, london=AWS | before))
    controller = world.controller
    fleet = replace(controller.adapters.fleet, config=config_of(home=SLURM, london=AWS | after))
    controller.adapters = replace(controller.adapters, fleet=fleet)
    with pytest.raises(InputError, match=f"Node {world.node.id} .*{fix}"):
        controller.lead(world.database.take_lead())


@pytest.mark.parametrize(
    ("queue", "is_refused"),
    [
        ({"url": "redis://localhost:6379/0", "list": "tasks"}, True),
        ({"url": "redis://[::1]:6379", "stream": "tasks"}, True),
        ({"url": "redis://cache.example.org", "list": "tasks"}, False),
        # Only the server reads this one.
        ({"url": "http://127.0.0.1:9090", "query": "waiting"}, False),
    ],
)
def test_no_node_is_rented_for_a_worker_that_could_not_reach_its_queue(queue, is_refused):
    refusal = places_for(LOCAL, spec={"kind": "worker", "queue": queue})["burst"]
    assert "can't reach" in refusal if is_refused else refusal is None
