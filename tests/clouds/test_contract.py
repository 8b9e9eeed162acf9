"""What every cloud has to do, with a crash before and after each of its outside calls.

A cloud's harness is `tests/support/NAME.py`. Its `billing()` is the account's own truth.
"""

import importlib
import time
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from itertools import count
from unittest import mock

import pytest
from urllib3.connectionpool import HTTPConnectionPool

from burstlane.clouds.access import NodeAccess
from burstlane.clouds.cloud import (
    ANY_INSTALLATION,
    CloudError,
    CredentialsError,
    LaunchRefusedError,
    ThrottledError,
)
from burstlane.control.observe.sweep import LEFTOVERS_EVERY_S, ExpectedNode, Sweep
from burstlane.model.events import NodeGone, OrphanRemoved
from tests.support.launches import launch_of
from tests.support.simulated import FakeClock


def on(*clouds):
    """Run a test on these clouds. Nimbus, a third party's package, needs no stand-in server."""
    accounts = [
        pytest.param(name, marks=() if name == "nimbus" else pytest.mark.cloud) for name in clouds
    ]
    return pytest.mark.parametrize("account", accounts, indirect=True)


BUILT_IN = ("aws", "gcp", "azure")
every_cloud = on("sandbox", "nimbus", *BUILT_IN)
real_clouds = on("nimbus", *BUILT_IN)
# Direct nodes and reservations are optional.
built_in_clouds = on(*BUILT_IN)


@pytest.fixture(scope="module")
def harness_of(tmp_path_factory):
    entered = {}
    with ExitStack() as stack:

        def enter(name):
            if name not in entered:
                module = importlib.import_module(f"tests.support.{name}")
                entered[name] = stack.enter_context(module.harness(tmp_path_factory.mktemp(name)))
            return entered[name]

        yield enter


@pytest.fixture
def account(request, harness_of):
    harness = harness_of(request.param)
    harness.reset()
    return harness


class Crash(BaseException):
    """The process dies here: nothing in the code under test may handle it."""


@contextmanager
def crash_at(account, point):
    """Point 0 is before the first outside call, 1 after it, and so on. Yields whether it came."""
    points, crashed = count(), []

    def wrap(real):
        def call(*arguments, **keywords):
            if crashed or next(points) == point:
                crashed.append(True)
                raise Crash
            result = real(*arguments, **keywords)
            if next(points) == point:
                crashed.append(True)
                raise Crash
            return result

        return call

    with ExitStack() as stack, suppress(Crash):
        for owner, name in getattr(account, "outside_calls", [(HTTPConnectionPool, "urlopen")]):
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        yield crashed


def until_known(account, call):
    """As the controller does: the same call again, until it has an answer."""
    for _ in range(5):
        try:
            return call()
        except CloudError as error:
            last = error
            account.settle()
    raise last


def launched(account, cloud, launch):
    machines = until_known(account, lambda: cloud.launch(launch))
    account.settle()
    return machines


def running(account):
    return sorted(node for kind, node in account.billing() if kind == "machine")


def sweep(account, cloud, expected=(), looks=4):
    clock, found = FakeClock(), []
    clock.jump = time.time() - clock.now()
    sweeper = Sweep(account.pool, clock)
    for _ in range(looks):
        account.settle()
        found += sweeper.run(cloud, expected)
        clock.elapsed += LEFTOVERS_EVERY_S
    account.settle()
    return found


@every_cloud
def test_offers_have_prices_in_both_markets_and_several_zones(account):
    offers = account.cloud().offers()
    assert {each_offer.market for each_offer in offers} == {"spot", "on-demand"}
    assert len({each_offer.zone for each_offer in offers}) > 1
    assert all(each_offer.price > 0 and each_offer.pool == account.pool for each_offer in offers)
    assert len({each_offer.key for each_offer in offers}) == len(offers)


@every_cloud
@pytest.mark.parametrize("market", ["spot", "on-demand"])
def test_a_machine_is_launched_once_listed_and_deleted_with_its_parts(account, market):
    cloud = account.cloud()
    launch = launch_of(cloud, "london-1-ours", market=market)
    (machine,) = launched(account, cloud, launch)
    assert [listed.id for listed in launched(account, account.cloud(), launch)] == [machine.id]
    assert account.user_data(machine.node) == launch.boots[0]["script"]

    (listed,) = account.cloud().machines()
    assert (listed.id, listed.node, listed.ended_at) == (machine.id, "london-1-ours", None)
    assert listed.price == launch.offer.price
    assert abs(listed.started_at - time.time()) < 300
    assert all(listed.tags[key] == launch.tags[key] for key in ("installation", "team", "job_id"))

    for _ in range(2):
        until_known(account, lambda: cloud.terminate(machine.id))
        account.settle()
    assert account.billing() == []
    assert all(listed.ended_at is not None for listed in cloud.machines())


@every_cloud
def test_a_crash_anywhere_in_a_launch_leaves_one_machine_for_each_node(account):
    names = ["london-1-ours", "london-2-ours"]
    after = account.cloud()
    launch = launch_of(after, *names)
    for point in count():
        account.reset()
        account.late = True
        cloud = account.cloud()
        with crash_at(account, point) as crashed:
            until_known(account, lambda: cloud.launch(launch))  # noqa: B023
        machines = launched(account, account.cloud(), launch)
        assert [listed.node for listed in machines] == running(account) == names, point
        assert all(listed.ended_at is None for listed in machines)
        if not crashed:
            break
    assert point >= 4


@every_cloud
def test_a_crash_anywhere_in_a_refused_gang_leaks_nothing(account):
    launch = launch_of(account.cloud(), "london-1-ours", "london-2-ours")
    for point in count():
        account.reset()
        account.sell_out(after=1)
        cloud = account.cloud()
        with crash_at(account, point) as crashed, suppress(LaunchRefusedError):
            launched(account, cloud, launch)
        cloud = account.cloud()
        with pytest.raises(LaunchRefusedError) as refusal:
            launched(account, cloud, launch)
        account.settle()
        assert (refusal.value.cause, running(account)) == ("no-capacity", []), point
        sweep(account, cloud, looks=1)
        assert account.billing() == [], point
        if not crashed:
            break


@every_cloud
def test_a_crash_anywhere_in_a_deletion_or_a_sweep_leaks_nothing(account):
    launch = launch_of(account.cloud(), "london-1-ours")
    for point in count():
        account.reset()
        cloud = account.cloud()
        (machine,) = launched(account, cloud, launch)
        with crash_at(account, point) as crashed:
            cloud.renew(machine.id, time.time() + 7200)
            cloud.terminate(machine.id)
            sweep(account, cloud, looks=1)
        sweep(account, account.cloud(), looks=3)
        assert account.billing() == [], point
        if not crashed:
            break
    assert point >= 2


@every_cloud
def test_quota_is_told_apart_from_stock(account):
    account.limit_quota(1)
    cloud = account.cloud()
    with pytest.raises(LaunchRefusedError, match=r"(?i)quota") as refusal:
        launched(account, cloud, launch_of(cloud, "london-1-ours", "london-2-ours"))
    account.settle()
    assert (refusal.value.cause, running(account)) == ("quota", [])


@every_cloud
def test_a_launch_whose_lease_has_run_out_makes_nothing(account):
    cloud = account.cloud()
    with pytest.raises(LaunchRefusedError) as refusal:
        cloud.launch(launch_of(cloud, "london-1-ours", lease_s=-1))
    assert (refusal.value.cause, account.billing()) == ("expired", [])


@every_cloud
def test_a_reclaimed_machine_is_found_gone(account):
    cloud = account.cloud()
    launch = launch_of(cloud, "london-1-ours")
    launched(account, cloud, launch)
    account.reclaim("london-1-ours")
    # Long enough for one that vanished before any listing showed it.
    expected = [ExpectedNode("london-1-ours", True, None, launch.boots[0]["lease_end"])]
    found = sweep(account, cloud, expected, looks=32 if not cloud.machines() else 2)
    assert {(type(event), event.node) for event in found} == {(NodeGone, "london-1-ours")}
    assert account.billing() == []


@every_cloud
def test_the_sweep_ends_our_orphans_on_every_page_and_nobody_elses(account):
    ours, theirs = account.cloud(), account.cloud("theirs")
    names = [f"london-{number}-ours" for number in range(1, 5)]
    launch = launch_of(ours, *names)
    launched(account, ours, launch)
    launched(account, theirs, launch_of(theirs, "london-1-theirs", installation="theirs"))
    everyone = account.cloud(ANY_INSTALLATION).machines()
    assert sorted(listed.tags["installation"] for listed in everyone) == ["ours"] * 4 + ["theirs"]

    found = sweep(account, ours, [ExpectedNode(names[0], True, None, launch.boots[0]["lease_end"])])
    assert [(type(event), event.team) for event in found] == [(OrphanRemoved, "vision")] * 3
    assert {node for _, node in account.billing()} == {names[0], "london-1-theirs"}


@real_clouds
def test_c3_parts_that_outlive_their_machine_are_removed_if_they_are_ours(account):
    for installation in ("ours", "theirs"):
        cloud, node = account.cloud(installation), f"london-1-{installation}"
        launched(account, cloud, launch_of(cloud, node, installation=installation))
        account.strand(node)
    cloud = account.cloud()
    leftovers, before = cloud.leftovers(), account.billing()
    assert {leftover.node for leftover in leftovers} == {"london-1-ours"}
    sweep(account, cloud)
    assert (
        account.billing() == [charge for charge in before if charge[1] == "london-1-theirs"] != []
    )
    cloud.remove(leftovers[0])


@real_clouds
def test_a_renewal_reaches_the_tag_that_the_reaper_reads(account):
    cloud = account.cloud()
    launch = launch_of(cloud, "london-1-ours")
    launched(account, cloud, launch)
    first = launch.boots[0]["lease_end"]
    assert cloud.machines()[0].lease_end == pytest.approx(first, abs=1)
    assert sweep(account, cloud, [ExpectedNode("london-1-ours", True, None, first + 900)], 1) == []
    (machine,) = cloud.machines()
    assert machine.lease_end == pytest.approx(first + 900, abs=1)
    assert machine.tags["team"] == "vision"


@real_clouds
def test_throttling_is_not_a_refusal_and_a_failed_listing_is_not_an_empty_one(account):
    cloud = account.cloud()
    launch = launch_of(cloud, "london-1-ours")
    account.throttle(True)
    for call in (lambda: cloud.launch(launch), cloud.machines, cloud.leftovers):
        with pytest.raises(ThrottledError):
            call()
    account.throttle(False)
    launched(account, cloud, launch)
    assert running(account) == ["london-1-ours"]


@real_clouds
def test_bad_credentials_are_named_and_stop_neither_offers_nor_checks(account):
    launch = launch_of(account.cloud(), "london-1-ours")
    account.deny(True)
    cloud = account.cloud()
    assert cloud.offers()
    with pytest.raises(CredentialsError):
        cloud.machines()
    with pytest.raises((CredentialsError, LaunchRefusedError)) as error:
        cloud.launch(launch)
    assert getattr(error.value, "cause", "credentials") == "credentials"
    failures = [finding for finding in cloud.check() if finding.level == "failure"]
    assert failures[0].check == "credentials" and failures[0].fix
    account.deny(False)
    assert cloud.machines() == [] == account.billing()


@every_cloud
def test_checks_change_nothing_and_name_their_fixes(account):
    findings = account.cloud().check()
    assert ("credentials", "ok") in {(finding.check, finding.level) for finding in findings}
    assert all(finding.fix for finding in findings if finding.level != "ok")
    assert account.billing() == []


@built_in_clouds
@pytest.mark.parametrize("keys", [{}, {"ssh": {"via": "private"}}])
def test_a_direct_node_has_addresses_and_a_serial_log_until_it_is_gone(account, keys):
    cloud = account.cloud(**account.direct_keys(), **keys)
    assert isinstance(cloud, NodeAccess)
    (machine,) = launched(account, cloud, launch_of(cloud, "london-1-ours"))
    public, private = cloud.addresses(machine.id)
    assert ip_address(private).is_private and (public is None) == bool(keys)
    assert cloud.console(machine.id) == ""
    account.consoles["london-1-ours"] = "Booting\nKernel panic\n"
    assert cloud.console(machine.id) == "Booting\nKernel panic\n"

    account.consoles.clear()
    cloud.terminate(machine.id)
    account.settle()
    assert (cloud.addresses(machine.id), cloud.console(machine.id)) == (None, "")


@built_in_clouds
def test_port_22_admits_exactly_what_each_installation_last_asked_for(account):
    keys, clouds = account.direct_keys(), {}
    for name in ("ours", "theirs"):
        cloud = clouds[name] = account.cloud(name, **keys)
        launched(account, cloud, launch_of(cloud, f"london-1-{name}", installation=name))

    def admitted(name):
        callers = ("203.0.113.7", "203.0.113.8", "192.0.2.9")
        return [caller for caller in callers if account.reaches_ssh(f"london-1-{name}", caller)]

    clouds["ours"].admit(["203.0.113.7/32", "192.0.2.0/24"])
    assert admitted("ours") == ["203.0.113.7", "192.0.2.9"]
    clouds["ours"].admit(["192.0.2.9"])
    assert admitted("ours") == ["192.0.2.9"]

    clouds["theirs"].admit(["203.0.113.8/32"])
    account.calls, before = [], account.calls
    account.cloud("ours", **keys).admit(["192.0.2.9/32"])
    repeated = [call for call in account.calls if getattr(call, "path", "") != "/token"]
    verbs = {getattr(call, "action", None) or call.method for call in repeated}
    assert verbs in ({"GET"}, {"DescribeSecurityGroups"})
    account.calls = before

    clouds["ours"].admit([])
    assert "192.0.2.9" not in admitted("ours")
    assert admitted("theirs") == ["203.0.113.8"]
    with pytest.raises(CloudError, match="only IPv4"):
        clouds["ours"].admit(["2001:db8::/32"])


@built_in_clouds
@pytest.mark.parametrize("ends_at", [None, 86400 * 30_000])
def test_a_reservation_is_an_offer_of_its_own_that_never_becomes_a_paid_launch(account, ends_at):
    ((kind, names),) = account.reserve("held", 3, used=1, ends_at=ends_at).items()
    cloud = account.cloud(reservations={kind: [*names, "expired"]}, markets="spot")
    launch = launch_of(cloud, "a", "b", market="on-demand")
    prepaid = launch.offer.prepaid
    assert (launch.offer.price, prepaid.name, prepaid.nodes) == (0, "held", 3)
    assert prepaid.ends_at == (ends_at and pytest.approx(ends_at, abs=1800))
    launched(account, cloud, launch)
    assert account.is_prepaid("a") and account.is_prepaid("b")

    restarted = account.cloud(reservations={kind: names})
    with pytest.raises(LaunchRefusedError) as refusal:
        launched(account, restarted, launch_of(cloud, "c", market="on-demand"))
    account.settle()
    assert (refusal.value.cause, running(account)) == ("no-capacity", ["a", "b"])
    assert any("expired is not an active" in finding.detail for finding in cloud.check())

    account.deny(True)
    assert launch.offer in cloud.offers()
