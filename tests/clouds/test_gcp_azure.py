"""What the contract leaves open on Google Cloud and Azure: their requests, quirks and roles."""

from contextlib import ExitStack, suppress

import pytest

from burstlane.clouds.azure import terraform as azure_terraform
from burstlane.clouds.azure.machines import image_for
from burstlane.clouds.cloud import CloudError, CredentialsError, LaunchRefusedError, NotSentError
from burstlane.clouds.gangs import LaunchPendingError
from burstlane.clouds.gcp import terraform as gcp_terraform
from burstlane.clouds.gcp.cloud import GcpCloud
from burstlane.model.config.config import Config
from tests.support import azure as azure_stub
from tests.support import gcp as gcp_stub
from tests.support.cloud_stub import Refusal
from tests.support.launches import launch_of
from tests.support.tofu import parse

pytestmark = pytest.mark.cloud

NODE = "london-1-ours"
KEY = "projects/p/locations/europe-west2/keyRings/r/cryptoKeys/k"


@pytest.fixture(scope="module")
def accounts(tmp_path_factory):
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(module.harness(tmp_path_factory.mktemp(name)))
            for name, module in (("gcp", gcp_stub), ("azure", azure_stub))
        }


@pytest.fixture
def gcp(accounts):
    accounts["gcp"].reset()
    return accounts["gcp"]


@pytest.fixture
def azure(accounts):
    accounts["azure"].reset()
    return accounts["azure"]


@pytest.fixture(params=["gcp", "azure"])
def account(request):
    return request.getfixturevalue(request.param)


def launched(account, cloud, launch):
    for _ in range(6):
        try:
            return cloud.launch(launch)
        except LaunchPendingError:
            pass
        finally:
            account.settle()
    raise AssertionError("the launch was never decided")


def is_creation(call):
    return call.method in ("POST", "PUT") and (
        call.path.endswith("/instances") or "/virtualMachines/" in call.path
    )


def refuse_creations(account, *refusal):
    def refuse(call):
        if is_creation(call):
            raise Refusal(*refusal)

    account.on_call = refuse


def tidy(account, cloud):
    for _ in range(2):
        account.settle()
        for leftover in cloud.leftovers():
            cloud.remove(leftover)
    account.settle()


def test_a_slow_gang_is_asked_for_at_once_and_does_not_block(account):
    account.late, cloud = True, account.cloud()
    launch = launch_of(cloud, "a", "b", "c")
    for _ in range(2):
        with pytest.raises(LaunchPendingError, match="still creating a, b, c"):
            cloud.launch(launch)
    assert len(list(filter(is_creation, account.calls))) == 3
    account.settle()
    assert [listed.node for listed in cloud.launch(launch)] == ["a", "b", "c"]


def test_a_reply_that_is_lost_makes_no_second_machine(account):
    def lose(call):
        if is_creation(call):
            account.after_call = lambda call: None
            raise Refusal(503, "backendError")

    account.late, account.after_call, cloud = True, lose, account.cloud()
    account.forgets_requests = True
    launch = launch_of(cloud, NODE)
    with pytest.raises(CloudError) as error:
        cloud.launch(launch)
    assert not isinstance(error.value, NotSentError)
    assert len(launched(account, cloud, launch)) == account.billing().count(("machine", NODE)) == 1


def test_only_an_outage_before_anything_was_asked_for_says_so(account):
    def fail_after(creations, *refusal):
        def fail(call):
            if len(list(filter(is_creation, account.calls[:-1]))) >= creations:
                raise Refusal(*refusal)

        account.on_call = fail

    cloud = account.cloud()
    launch = launch_of(cloud, "a", "b")
    fail_after(0, 503, "backendError")
    with pytest.raises(NotSentError):
        cloud.launch(launch)
    for refusal in ((503, "backendError"), (401, "authError")):
        account.reset()
        fail_after(1, *refusal)
        with pytest.raises(CloudError) as error:
            account.cloud().launch(launch)
        assert not isinstance(error.value, NotSentError | CredentialsError)


def test_names_and_tags_that_the_cloud_would_refuse_come_back_whole(account):
    cloud = account.cloud(tags={"Cost:Centre": "R&D 7"})
    tags = {"team": "R.D_Vision", "job": "Tune-" + "x" * 58}
    names = ["9_A.b-" + "n" * 70 + suffix for suffix in ("-1", "-2")]
    launched(account, cloud, launch_of(cloud, *names, **tags))
    machines = account.cloud().machines()
    assert sorted(listed.node for listed in machines) == names
    wanted = tags | {"checkpoint": "s3://bucket/checkpoints/j1.0"}
    assert wanted.items() <= machines[0].tags.items()
    assert "SECRET" not in str([request.body for request in account.calls])


def test_a_machine_that_is_only_shut_down_is_reported_for_deletion(account):
    cloud = account.cloud()
    launched(account, cloud, launch_of(cloud, NODE, market="on-demand"))
    assert not cloud.machines()[0].stopped
    account.power_off(NODE)
    (machine,) = cloud.machines()
    assert (machine.stopped, machine.ended_at) == (True, None)
    cloud.terminate(machine.id)
    assert cloud.machines()[0].ended_at is not None


def test_a_google_node_that_powered_off_is_booked_until_then(gcp):
    cloud = gcp.cloud()
    (machine,) = launched(gcp, cloud, launch_of(cloud, NODE))
    gcp.power_off(NODE)
    gcp.instance(NODE)["lastStopTimestamp"] = "2033-05-17T20:33:20.000-07:00"
    cloud.terminate(machine.id)
    assert cloud.machines()[0].ended_at == 2e9


def test_googles_open_reservation_is_never_paid_for_twice(gcp):
    cloud = gcp.cloud(reservations=gcp.reserve("open", 2, by_name=False))
    launched(gcp, cloud, launch_of(cloud, "first", market="on-demand"))
    assert gcp.is_prepaid("first")

    def somebody_else_is_quicker(call):
        if is_creation(call):
            gcp.reserve("open", 2, used=2, by_name=False)

    gcp.on_call = somebody_else_is_quicker
    for name in ("overtaken", "too-late"):
        with pytest.raises(LaunchRefusedError, match="open is full"):
            launched(gcp, cloud, launch_of(cloud, name, market="on-demand"))
    assert {node for _, node in gcp.billing()} == {"first"}
    assert len(list(filter(is_creation, gcp.calls))) == 2


def test_azure_rents_nothing_that_nothing_could_delete(azure):
    azure.reaper = {"properties": {"state": "Disabled"}}
    cloud = azure.cloud()
    with pytest.raises(LaunchRefusedError, match=r"switched off.*connect azure"):
        launched(azure, cloud, launch_of(cloud, NODE))
    assert azure.billing() == []
    assert {found.check: found.level for found in cloud.check()}["reaper"] == "failure"
    cloud = azure.cloud(identity="deletes-itself")
    launched(azure, cloud, launch_of(cloud, NODE))
    assert azure.part(NODE)["identity"]["type"] == "UserAssigned"


def test_azure_finds_a_stopped_machine_with_a_role_on_one_group(azure):
    def only_the_group(call):
        if call.query.get("statusOnly"):
            raise Refusal(403, "AuthorizationFailed")

    cloud, azure.on_call = azure.cloud(), only_the_group
    launched(azure, cloud, launch_of(cloud, NODE))
    azure.power_off(NODE)
    assert [machine.stopped for machine in cloud.machines()] == [True]


@pytest.mark.parametrize(
    ("model", "image"), [("V100", "2204-v100"), ("H100", "2404"), ("MI300X", "2204-rocm")]
)
def test_azures_image_has_a_driver_for_the_gpu(azure, model, image):
    pool = azure.config().pools["london"]
    assert image_for(pool, model) == f"microsoft-dsvm:ubuntu-hpc:{image}:latest"


def test_googles_direct_nodes_get_local_ssds_that_are_priced(gcp):
    prices = []
    for name, wanted in (("with", True), ("without", False)):
        cloud = gcp.cloud(joins=None, gcp={"project": gcp_stub.PROJECT, "local_ssd": wanted})
        launched(gcp, cloud, launch := launch_of(cloud, name))
        scratch = [
            (disk["interface"], disk["autoDelete"]) for disk in gcp.instance(name)["disks"][1:]
        ]
        assert scratch == [("NVME", True)] * wanted
        prices.append(launch.offer.disk_price)
    assert prices[0] - prices[1] == pytest.approx(375 * 0.08 / 730 * 10**6, abs=1)


def test_googles_t4s_are_attached_in_the_zones_that_sell_them(gcp, tmp_path):
    for types in gcp.sold.values():
        types.append("n1-standard-8")
    (tmp_path / "t4.csv").write_text(gcp.PRICES + "gcp,europe-west2,n1-standard-8-t4x1,0.9,0.3\n")
    config = gcp.config(types="n1-*")
    prices = config.prices.model_copy(update={"file": str(tmp_path / "t4.csv")})
    cloud = GcpCloud("london", config.model_copy(update={"prices": prices}), tmp_path, "ours")
    assert {(offer.zone, offer.shape.gpu_model) for offer in cloud.offers()} == {
        ("europe-west2-b", "T4")
    }
    launched(gcp, cloud, launch_of(cloud, NODE))
    made = gcp.instance(NODE)
    assert made["machineType"].endswith("/n1-standard-8")
    assert made["guestAccelerators"][0]["acceleratorCount"] == 1


@pytest.mark.parametrize(
    ("cloud", "refusal", "cause", "message"),
    [
        ("gcp", (412, "conditionNotMet"), "error", "organisation policy"),
        ("gcp", (403, "quotaExceeded"), "quota", "Ask for more"),
        ("gcp", (403, "forbidden", "Required 'compute.disks.create'"), "credentials", "disks.cr"),
        ("gcp", (503, "ZONE_RESOURCE_POOL_EXHAUSTED"), "no-capacity", "sold out in europe-west2-a"),
        ("gcp", (404, "notFound", "The image was not found"), "error", "image was not found"),
        ("azure", (403, "RequestDisallowedByPolicy"), "error", "Azure policy"),
        ("azure", (403, "AuthorizationFailed"), "credentials", "export terraform"),
        ("azure", (409, "SkuNotAvailable"), "no-capacity", "sold out in zone 1"),
        ("azure", (409, "SpotPriceGreaterThanProvidedMaxPrice"), "no-capacity", "costs more"),
        ("azure", (409, "OperationNotAllowed", "The disk is too small."), "error", "too small"),
    ],
)
def test_each_refusal_has_its_own_cause_and_words(request, cloud, refusal, cause, message):
    account = request.getfixturevalue(cloud)
    adapter = account.cloud(public_address=True)
    refuse_creations(account, *refusal)
    with pytest.raises(LaunchRefusedError, match=message) as error:
        adapter.launch(launch_of(adapter, NODE))
    assert (error.value.cause, account.billing()) == (cause, [])


def test_c3_nothing_of_ours_outlives_five_launches_of_which_two_fail(azure):
    cloud = azure.cloud(public_address=True)
    theirs = {"name": "data", "tags": {"owner": "finance"}, "properties": {}}
    azure.resources["Microsoft.Compute/disks"]["data"] = theirs
    made = [launched(azure, cloud, launch_of(cloud, f"good-{n}"))[0] for n in range(3)]
    azure.sell_out()
    with pytest.raises(LaunchRefusedError, match="sold out"):
        launched(azure, cloud, launch_of(cloud, "failed-late"))
    azure.limit_quota(3)
    azure.reserves_interfaces = True
    with pytest.raises(LaunchRefusedError, match="LowPriorityCores"):
        launched(azure, cloud, launch_of(cloud, "failed-early"))
    assert [kind for kind, node in azure.billing() if "failed" in node] == ["address", "interface"]
    for machine in made:
        cloud.terminate(machine.id)
    tidy(azure, cloud)
    assert azure.billing() == [("disk", "")]


def test_c3_on_google_an_address_is_part_of_its_instance(gcp):
    cloud = gcp.cloud(public_address=True)
    gcp.disks["data"] = {"name": "data", "zone": gcp_stub.ZONES[0], "users": [], "status": "READY"}
    gcp.sell_out(after=3)
    for number in range(5):
        with suppress(LaunchRefusedError):
            launched(gcp, cloud, launch_of(cloud, f"node-{number}"))
    asked_for = next(filter(is_creation, gcp.calls)).body
    assert "natIP" not in asked_for["networkInterfaces"][0]["accessConfigs"][0]
    gcp.strand("node-0")
    for machine in cloud.machines():
        cloud.terminate(machine.id)
    tidy(gcp, cloud)
    assert gcp.billing() == [("disk", "")]


def test_googles_offers_and_defaults(gcp):
    cloud = gcp.cloud()
    sold = {
        (each_offer.type, each_offer.market, each_offer.zone[-1]) for each_offer in cloud.offers()
    }
    assert ("n2-standard-4", "spot", "c") in sold and ("g2-standard-4", "spot", "c") not in sold
    assert {market for name, market, _ in sold if name == "a3-highgpu-1g"} == {"spot"}
    launched(gcp, cloud, launch_of(cloud, NODE))
    made = gcp.instance(NODE)
    assert next(filter(is_creation, gcp.calls)).body["networkInterfaces"] == [
        {"subnetwork": "regions/europe-west2/subnetworks/burstlane-london"}
    ]
    assert "nvidia" in made["disks"][0]["initializeParams"]["sourceImage"]
    assert made["scheduling"]["instanceTerminationAction"] == "DELETE"
    assert "serviceAccounts" not in made
    assert made["disks"][0]["initializeParams"]["diskType"].endswith("/pd-ssd")
    assert not [request for request in gcp.calls if "aggregated" in request.path]


def test_googles_settings_reach_the_instance(gcp):
    keys = {"network": "vpc", "subnets": "gpu", "cpu_image": "family/own", "disk_key": KEY}
    cloud = gcp.cloud(types="n2-standard-4", zones="europe-west2-b", notice="2m", **keys)
    launched(gcp, cloud, launch_of(cloud, NODE))
    made = gcp.instance(NODE)
    assert made["machineType"] == "zones/europe-west2-b/machineTypes/n2-standard-4"
    assert made["networkInterfaces"][0]["network"] == "global/networks/vpc"
    assert made["disks"][0]["diskEncryptionKey"] == {"kmsKeyName": KEY}
    assert made["disks"][0]["initializeParams"]["sourceImage"] == "global/images/family/own"
    assert made["scheduling"]["preemptionNoticeDuration"] == {"seconds": "120"}


def test_azures_offers_and_defaults(azure):
    cloud = azure.cloud()
    sold = {(each_offer.type[9:11], each_offer.zone) for each_offer in cloud.offers()}
    assert sold == {("NC", "1"), ("NC", "2"), ("D4", "1"), ("D4", "2"), ("D4", "3")}
    launched(azure, cloud, launch_of(cloud, NODE))
    made = azure.part(NODE)
    assert azure.billing() == [(kind, NODE) for kind in ("disk", "interface", "machine")]
    assert made["zones"] == ["1"] and "identity" not in made
    disk = made["properties"]["storageProfile"]["osDisk"]
    assert (disk["managedDisk"]["storageAccountType"], disk["caching"]) == (
        "Premium_LRS",
        "ReadWrite",
    )
    assert made["properties"]["storageProfile"]["imageReference"]["offer"] == "ubuntu-hpc"
    assert azure.part(NODE, "interface")["properties"]["enableAcceleratedNetworking"]


def test_azures_spot_price_is_capped_at_the_leases_unless_negotiated(azure, tmp_path):
    launch = launch_of(cloud := azure.cloud(), "agreed")
    launched(azure, cloud, launch)
    config = azure.config()
    config = config.model_copy(update={"prices": config.prices.model_copy(update={"file": None})})
    cloud = type(cloud)("london", config, tmp_path, "ours")
    cloud.offers()
    launch.boots[0]["node"] = "listed"
    launched(azure, cloud, launch)
    caps = [azure.part(node)["properties"]["billingProfile"] for node in ("agreed", "listed")]
    assert caps == [{"maxPrice": -1}, {"maxPrice": 0.2}]


def test_azures_settings_and_a_region_without_zones(azure):
    azure.zones = []
    keys = {"disk_key": "keys", "image": "/CommunityGalleries/g/Images/i"}
    cloud = azure.cloud(types="Standard_NV36ads_A10_v5", **keys)
    launched(azure, cloud, launch_of(cloud, NODE, market="on-demand"))
    storage = azure.part(NODE)["properties"]["storageProfile"]
    assert "zones" not in azure.part(NODE)
    assert storage["imageReference"] == {"communityGalleryImageId": keys["image"]}
    assert storage["osDisk"]["managedDisk"]["diskEncryptionSet"]["id"].endswith("Sets/keys")


def test_checks_find_what_is_wrong(account):
    assert {finding.level for finding in account.cloud().check()} == {"ok"}
    account.reaper = None
    cloud = account.cloud(subnets="typo", reservations={"g": "absent"}, max_gpus=50, types="absent")
    found = {finding.check: finding for finding in cloud.check() if finding.level != "ok"}
    assert found.keys() == {"network", "reservations", "quota", "reaper", "prices"}
    assert "can't be found" in found["reaper"].detail
    assert {request.method for request in account.calls if request.path != "/token"} == {"GET"}


@pytest.mark.parametrize("joins", ["home", None])
@pytest.mark.parametrize("name", ["gcp", "azure"])
def test_the_exported_role_covers_every_call(request, name, joins, tmp_path):
    account = request.getfixturevalue(name)
    terraform = {"gcp": gcp_terraform, "azure": azure_terraform}[name]
    together = {"gcp": "placement_policy", "azure": "placement_group"}[name]
    keys = {"image": "own", "disk_key": "key", name: account.pool_keys()[name] | {together: "near"}}
    keys |= {"joins": joins, "public_address": False, "reservations": account.reserve("held", 2)}
    cloud = account.cloud(**keys)
    first, second = launched(account, cloud, launch_of(cloud, "a", "b"))
    if not joins:
        for sources in (["192.0.2.1"], ["192.0.2.2"], []):
            cloud.admit(sources)
        cloud.addresses(first.id)
        cloud.console(first.id)
    cloud.renew(first.id, 2e9)
    account.strand("b")
    cloud.terminate(cloud.machines()[0].id)
    tidy(account, cloud)
    account.limit_quota(0)
    with pytest.raises(LaunchRefusedError):
        launched(account, cloud, launch_of(cloud, "c", "d"))
    account.cloud().check()
    assert second.node == "b" and account.billing() == []

    files = parse(terraform.modules(account.config(**keys)), tmp_path)
    outputs = {
        key.strip('"'): value
        for one in files["pool/main.tf"]["output"]
        for key, value in one.items()
    }
    assert "store" in outputs["keys"]["value"]
    # A sealed node reaches its bucket only at a private address.
    made = {
        kind.strip('"') for resource in files["pool/network.tf"]["resource"] for kind in resource
    }
    assert made & {"google_compute_global_forwarding_rule", "azurerm_private_endpoint"}
    (lists,) = files["pool/permissions.tf"]["locals"]
    roles = {role: lists.get(role, ()) for role in ("change", "use", "read")}
    roles |= {role: lists[role] for role in lists if role.startswith("direct_") and not joins}
    granted = {item.strip('"') for items in roles.values() for item in items}
    needed = set().union(*(request.permissions for request in account.calls))
    assert len(needed) > 15 and needed - granted == set()
    # No node has an identity with which it could delete another.
    assert "identity" not in outputs["keys"]["value"]
    assert "node" not in str(files["pool/roles.tf"]["locals"])
    # A pool with no public addresses can't be given one, and nobody can run commands on a node.
    wide = ("*", "useExternalIp", "publicIPAddresses/write", "runCommand", "setIamPolicy")
    assert not [action for action in granted if any(word in action for word in wide)]


def test_googles_terraform_applies_for_a_projects_owner_and_keeps_nothing_deleted(gcp, tmp_path):
    files = parse(gcp_terraform.modules(gcp.config()), tmp_path)

    def blocks(file, kind):
        return {key.strip('"'): body for one in files[file][kind] for key, body in one.items()}

    assert blocks("main.tf", "variable")["restrict_locations"]["default"] is False
    assert blocks("main.tf", "provider")["google"]["user_project_override"] is True
    (bucket,) = blocks("pool/main.tf", "resource")["google_storage_bucket"].values()
    assert bucket["soft_delete_policy"][0]["retention_duration_seconds"] == 0
    network = blocks("pool/network.tf", "resource")
    (endpoint,) = network["google_compute_global_forwarding_rule"].values()
    (registration,) = endpoint["service_directory_registrations"]
    assert "var.region" in registration["service_directory_region"]


def test_the_allowlists_follow_the_tiers():
    def pool(cloud, region):
        return {"cloud": cloud, "region": region, "max_gpus": 1}

    pools = {"home": {"engine": "slurm"}, "a.b": pool("gcp", "europe-west2")}
    pools |= {"a_b": pool("gcp", "europe-west6"), "Z": pool("azure", "switzerlandnorth")}
    config = Config.model_validate({"pools": pools | {"uk": pool("azure", "uksouth")}})
    google = gcp_terraform.modules(config)["main.tf"]
    (allowed,) = (line for line in google.splitlines() if '"uk-or-eu"' in line)
    assert '"europe-west2"' in allowed and '"europe-west6"' not in allowed
    assert len({line for line in google.splitlines() if line.startswith("module")}) == 2
    _, zurich, london = azure_terraform.modules(config)["main.tf"].split('module "')
    assert '"uk-only"  = ["uksouth", "ukwest"]' in london
    assert "uk-or-eu" not in zurich and "switzerland" not in london
