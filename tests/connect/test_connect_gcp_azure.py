"""`connect` and `disconnect` on Google Cloud and Azure, against their stand-ins.

Those have no storage service, so a folder stands in for the inside of a pool's bucket.
"""

import json
from importlib.resources import files
from types import SimpleNamespace

import pytest

from burstlane.clouds.azure.reaper_steps import REAPER_ACTIONS
from burstlane.control.adapters import cloud_of
from burstlane.model.api.doctor import finding
from burstlane.operations.doctor.checks import try_store
from burstlane.storage.locations import open_store
from tests.support import azure_subscription, gcp_project
from tests.support.azure import SUBSCRIPTION
from tests.support.azure_subscription import CALLER
from tests.support.cloud_stub import Refusal
from tests.support.gcp import PROJECT
from tests.support.gcp_project import OWNERS, USER

pytestmark = pytest.mark.cloud

COMMANDS = {
    "gcp": f"connect gcp --region europe-west2 --set gcp.project={PROJECT}",
    "azure": "connect azure --region uksouth",
}
EVERYTHING = {
    "gcp": dict.fromkeys(("network", "subnet", "rule", "bucket", "workflow", "job"), 1)
    | {"account": 2, "role": 2, "binding": 3},
    "azure": [
        *("containers", "networkSecurityGroups", "resourceGroups", "roleAssignments"),
        *("roleAssignments", "roleDefinitions", "storageAccounts", "virtualNetworks", "workflows"),
    ],
}


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    store = open_store(str(tmp_path / "bucket"))
    for module in ("connect", "disconnect"):
        stores = SimpleNamespace(of_pool=lambda pool: store)
        monkeypatch.setattr(
            f"burstlane.cli.commands.admin.connect.{module}.Stores", lambda *_, s=stores: s
        )
    return store


def signed_in(cloud, module, laptop, tmp_path):
    with module.harness(tmp_path / cloud) as account:
        laptop.file.write_text(f"prices: {{api: false, file: {account.folder}/prices.csv}}\n")
        account.name = cloud
        account.connect = (
            f"{COMMANDS[cloud]} --budget 50 --pool p --yes --set endpoint={account.url}"
        )
        yield account


@pytest.fixture
def gcp(laptop, tmp_path, bucket):
    yield from signed_in("gcp", gcp_project, laptop, tmp_path)


@pytest.fixture
def azure(laptop, tmp_path, bucket, monkeypatch):
    for account in signed_in("azure", azure_subscription, laptop, tmp_path):
        listed = [{"id": "another", "isDefault": False}, {"id": SUBSCRIPTION, "isDefault": True}]
        profile = json.dumps({"subscriptions": listed})
        (tmp_path / "azureProfile.json").write_text(profile, encoding="utf-8-sig")
        with monkeypatch.context() as patch:
            patch.setenv("AZURE_CONFIG_DIR", str(tmp_path))
            yield account


@pytest.fixture(params=["gcp", "azure"])
def cloud(request):
    return request.getfixturevalue(request.param)


def test_a_new_account_is_connected_again_without_harm_and_disconnected(cloud, laptop, tmp_path):
    assert "error" not in laptop.run(cloud.connect)
    assert cloud.created() == EVERYTHING[cloud.name]
    config, written = laptop.config(), laptop.file.read_text()
    assert config.pools["p"].direct and config.pools["p"].identity is None

    cloud_of(config, "p", tmp_path, "ours").admit(["203.0.113.9/32"])
    with_rule = cloud.created()
    assert with_rule != EVERYTHING[cloud.name]
    assert "Creating" not in laptop.run(cloud.connect)
    assert (cloud.created(), laptop.file.read_text()) == (with_rule, written)

    laptop.run("disconnect p --yes")
    assert not cloud.created() and "p" not in laptop.config().pools


@pytest.mark.parametrize("then", ["connect", "disconnect"])
def test_a_run_that_stops_half_way_can_be_finished_or_undone(cloud, laptop, then):
    def refuse(call):
        if "/workflows" in call.path and call.method in ("POST", "PUT"):
            raise Refusal(403, "AuthorizationFailed", "Permission denied.")

    cloud.on_call = refuse
    assert f"docs/tasks/clouds/{cloud.name}.md" in laptop.run(cloud.connect, expect=1)
    assert cloud.created() and "p" not in laptop.config().pools
    cloud.on_call = lambda call: None
    if then == "connect":
        laptop.run(cloud.connect)
        assert cloud.created() == EVERYTHING[cloud.name]
    laptop.run("disconnect p --yes")
    assert not cloud.created()


def test_kept_data_is_found_again_by_the_next_connect(cloud, laptop, bucket):
    laptop.run(cloud.connect)
    store = laptop.config().pools["p"].store
    bucket.put("checkpoint", b"weights")
    cloud.objects = {"a", "b/c d", "e"}
    laptop.run("disconnect p --yes", expect=2)
    laptop.run("disconnect p --yes --keep-data")
    assert {"bucket", "storageAccounts"} & set(cloud.created())
    assert not {"job", "workflows"} & set(cloud.created())
    laptop.run(cloud.connect)
    assert laptop.config().pools["p"].store == store
    laptop.run("disconnect p --yes --delete-data")
    assert not cloud.created()


def test_connect_waits_until_the_bucket_opens(azure, laptop, monkeypatch):
    refusals = [
        finding("store", "p", "failure", "403 AuthorizationPermissionMismatch", "Wait.")
    ] * 4
    monkeypatch.setattr(
        "burstlane.cli.commands.admin.connect.connect.try_store",
        lambda *given, **named: refusals.pop() if refusals else try_store(*given, **named),
    )
    assert "Waiting for the cloud" in laptop.run(azure.connect) and not refusals


def test_on_google_the_bucket_forgets_and_only_the_reaper_may_delete_nodes(gcp, laptop):
    laptop.run(gcp.connect)
    ((name, made),) = gcp.made["bucket"].items()
    assert made["softDeletePolicy"]["retentionDurationSeconds"] == "0"
    assert made["location"] == "europe-west2"
    assert made["iamConfiguration"]["publicAccessPrevention"] == "enforced"
    signer = laptop.config().pools["p"].store.signer
    assert gcp.policies[f"/v1/projects/{PROJECT}/serviceAccounts/{signer}"]["bindings"] == [
        {"role": "roles/iam.serviceAccountTokenCreator", "members": [f"user:{USER}"]}
    ]
    assert [f"serviceAccount:{signer}"] in (
        one["members"] for one in gcp.policies[f"/storage/v1/b/{name}"]["bindings"]
    )
    owners, may_delete, *_ = gcp.policies[f"/v1/projects/{PROJECT}"]["bindings"]
    assert owners == OWNERS and "startsWith('bl-')" in may_delete["condition"]["expression"]
    (workflow,) = gcp.made["workflow"].values()
    assert may_delete["members"] == [f"serviceAccount:{workflow['serviceAccount']}"]
    shipped = files("burstlane.clouds.gcp").joinpath("files/reaper.yaml").read_text()
    assert workflow["sourceContents"] == shipped


def test_on_google_each_obstacle_names_its_fix(gcp, laptop):
    gcp.has_billing = False
    assert f"gcloud billing projects link {PROJECT}" in laptop.run(gcp.connect, expect=1)
    gcp.turn_on_apis()
    gcp.lacks, gcp.all_regions_quota = {"iam.roles.create"}, 0
    said = laptop.run(gcp.connect, expect=1)
    assert "lacks iam.roles.create" in said
    assert "--quota-id=GPUS-ALL-REGIONS-per-project --preferred-value=4" in said
    gcp.lacks, gcp.all_regions_quota = set(), 8
    gcp.quotas = {"NVIDIA_L4_GPUS": 0, "NVIDIA_K80_GPUS": 8}
    said = laptop.run(f"{gcp.connect} --set types=g2-*", expect=1)
    assert "--quota-id=NVIDIA-L4-GPUS-per-project-region" in said and "region=europe-west2" in said
    assert not gcp.created()


def test_on_azure_the_caller_gets_the_blobs_and_the_reaper_only_its_group(azure, laptop):
    laptop.run(azure.connect)
    account, group = azure.one("storageAccounts"), azure.one("resourceGroups")
    assert account["sku"]["name"] == "Standard_LRS"
    assert not account["properties"]["allowBlobPublicAccess"]
    scopes = {
        made["properties"]["principalId"]: made["properties"]["scope"]
        for path, made in azure.made.items()
        if "/roleAssignments/" in path
    }
    assert scopes == {CALLER: account["id"], "the-reaper": group["id"]}
    assert azure.one("roleDefinitions")["properties"]["permissions"] == [
        {"actions": REAPER_ACTIONS}
    ]

    theirs = f"{group['id']}/providers/Microsoft.KeyVault/vaults/payroll"
    azure.made[theirs] = {"name": "payroll", "location": "uksouth", "properties": {}}
    assert "also holds payroll" in laptop.run("disconnect p --yes", expect=1)
    assert azure.created() == ["resourceGroups", "vaults"]


def test_on_azure_each_obstacle_names_its_fix(azure, laptop):
    azure.register_providers()
    azure.role["notActions"] = ["Microsoft.Authorization/*/Write"]  # as Contributor has
    azure.cores = {"cores": 10, "lowPriorityCores": 3, "T4Family": 0}
    said = laptop.run(azure.connect, expect=1)
    assert "lacks Microsoft.Authorization/roleAssignments/write" in said
    assert "az quota update --resource-name T4Family" in said and "value=16" in said
    assert "az quota update --resource-name cores" in said
    assert not azure.created()
