"""A third party's cloud, in a package of its own. `test_contract.py` tests its calls."""

import subprocess
import threading
from decimal import Decimal

import pytest

from burstlane.bridge.script import BootFacts, boot_script
from burstlane.clouds.registry import provider_of
from burstlane.control.adapters import cloud_of, offers_of
from burstlane.model.errors import InputError
from burstlane.model.events import Submission, Submitted
from burstlane.model.fleet import Fleet
from burstlane.model.providers.egress import egress_per_gb
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.state.state import State
from burstlane.policy.transitions.apply import apply
from burstlane.supervisor.notices import watch_notices
from tests.support import nimbus
from tests.support.metadata import metadata_service, orders_on

THAMES = {"cloud": "nimbus", "region": "thames"}
BARE = {"cloud": "bare-nimbus", "region": "hudson", "country": "GB"}


@pytest.fixture(autouse=True)
def _installed(tmp_path):
    with nimbus.installed(tmp_path):
        yield


def test_its_pool_has_its_own_section_and_a_real_clouds_defaults(tmp_path):
    config = nimbus.config_with(tmp_path, {"far": THAMES | {"nimbus": {"account": "lab"}}})
    pool = config.pools["far"]
    assert (pool.nimbus.account, pool.country, pool.boot_time, pool.notice) == (
        "lab",
        "GB",
        180,
        45,
    )
    assert egress_per_gb(config, "far", "home") == Decimal("0.05")
    assert config.model_dump(exclude_unset=True)["pools"]["far"]["nimbus"] == {"account": "lab"}
    assert list(config.warnings()) == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"region": "hudson", "country": "GB"}, ":1: pools.far.country: hudson is in US, not GB"),
        ({"region": "seine", "country": "GB"}, "'seine' is not a known region of nimbus"),
        ({"region": None}, "a pool on nimbus needs this key"),
        ({"zones": "hudson-1"}, "not a zone of thames. Write one like thames-1"),
        ({"time_scale": 60}, "time_scale: this key is only for `cloud: sandbox`"),
        (BARE | {"reclaim_rate": 1}, "reclaim_rate: this key is only for `cloud: sandbox`"),
        ({"nimbus": {"acount": "lab"}}, "unknown key. Did you mean `account`"),
        ({"types": "gale.*"}, "matches no type of nimbus"),
        ({"cloud": "nimbos", "nimbus": {}}, "'nimbos' is installed. Did you mean `nimbus`"),
    ],
)
def test_a_wrong_key_is_named(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        nimbus.config_with(tmp_path, {"far": THAMES | keys})


def test_restricted_work_is_refused_in_every_region_not_known_to_be_inside_its_tier(tmp_path):
    pools = {"thames": THAMES, "hudson": THAMES | {"region": "hudson"}, "bare": BARE}
    config = nimbus.config_with(tmp_path, pools)
    offers = {
        name: offers_of(config, name, cloud_of(config, name, tmp_path, "a")) for name in pools
    }
    fleet = Fleet(config, {"home": ()}, offers)

    def places_for(**keys):
        spec = WorkloadSpec.model_validate({"run": "true", "gpus": 1, "datasets": []} | keys)
        state = State(fleet)
        apply(state, Submitted(0, Submission("job", "job", "default", spec, 0)))
        (sub_queue,) = state.queue.sub_queues.values()
        return {fit.offer.pool for fit in sub_queue.eligibility.fits}

    assert places_for(tier="open") == {"thames", "hudson", "bare"}
    assert places_for(tier="uk-only") == {"thames"}


def test_a_cloud_with_no_descriptor_fails_closed_and_says_so(tmp_path):
    config = nimbus.config_with(tmp_path, {"far": BARE}, tiers={"ours": {"pools": "far"}})
    assert config.tiers_broken(["uk-only", "ours", "open"], "far") == ["uk-only"]
    assert egress_per_gb(config, "far", "home") == Decimal("0.12")
    gaps = ("its regions are", "what egress costs", "how a reclaim", "ends its own bill")
    for gap, warning in zip(gaps, config.warnings(), strict=True):
        assert warning.startswith("Pool 'far' is on bare-nimbus") and gap in warning


@pytest.mark.parametrize(("announced", "seconds"), [("40", 40), ("soon", 45)])
def test_its_script_gives_a_node_its_notice(announced, seconds):
    replies, notices, warnings = [(200, ""), (503, ""), (200, announced)], [], []
    with metadata_service(lambda *_: replies.pop(0)) as url:
        listeners = notices.append, warnings.append
        watch_notices(orders_on("nimbus"), url, *listeners, threading.Event(), poll_s=0.001)
    assert notices == [seconds]
    assert len(warnings) == 1 and "503" in warnings[0]


def test_its_machine_deletes_itself_before_it_powers_off():
    deletions = []

    def answer(method, path, headers):
        if method == "DELETE":
            deletions.append((path, headers["Authorization"]))
            return 202, ""
        return 200, '{"access_token": "key"}'

    with metadata_service(answer) as url:
        facts = BootFacts("n1", provider_of("nimbus"), "t", 0, (url,), "", "", url, url)
        definitions = boot_script(facts).rpartition("case ${1:-} in")[0]
        # These take the place of the commands that would act on the machine that runs the test.
        stand_ins = "nft() { :; }; sleep() { :; }; poweroff() { echo off; }"
        script = f"{definitions}{stand_ins}\ndestroy 'its time is up'"
        said = subprocess.check_output(["sh", "-c", script], text=True, env={})
    assert deletions == [("/machines/n1", "Bearer key")]
    assert said.endswith("deletion: 202\noff\noff\n")
