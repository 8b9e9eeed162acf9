"""The real boot script on a machine that no server answers: it has to end its own bill."""

import json
import time
from urllib.parse import unquote

import pytest

from burstlane.bridge.script import BootFacts, boot_script
from burstlane.clouds.registry import provider_of
from tests.support.live import until
from tests.support.machines import METADATA_URL, OUTSIDE, Machine
from tests.support.metadata import metadata_service

pytestmark = pytest.mark.bridge

AZURE_ID = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/virtualMachines/n1"
IDENTITY = "/subscriptions/s/resourceGroups/g/providers/M/userAssignedIdentities/node"
ANSWERS = {
    "/computeMetadata/v1/project/project-id": "lab",
    "/computeMetadata/v1/instance/zone": "projects/123/zones/europe-west2-a",
    "/computeMetadata/v1/instance/name": "n1",
    "/computeMetadata/v1/instance/service-accounts/default/token": '{"access_token":"ya29.g"}',
    "/metadata/instance/compute/resourceId": AZURE_ID,
    "/metadata/identity/oauth2/token": json.dumps({"access_token": "ey.a", "expires_in": "9"}),
}
DELETIONS = {
    "aws": [],
    "gcp": [("/compute/v1/projects/lab/zones/europe-west2-a/instances/n1", "Bearer ya29.g")],
    "azure": [(f"{AZURE_ID}?api-version=2024-07-01&forceDeletion=true", "Bearer ey.a")],
}


@pytest.fixture
def boot(cleanup, tmp_path):
    """The machine, and the deletions that its cloud's API took while it was still on."""

    def start(cloud, *, within_s=600, image="", failures=0, serve=None, identity=IDENTITY):
        deletions, refused = [], []

        def answer(method, path, headers):
            if method == "DELETE" and len(refused) < failures:
                refused.append(path)
                return 503, ""
            if method == "DELETE" and not machine.is_off:
                deletions.append((path, headers["Authorization"]))
                return 202, ""
            if path.startswith("/v1/"):
                return serve(path) if serve else None
            if "/oauth2/" in path and not unquote(path).endswith(f"&msi_res_id={IDENTITY}"):
                return 400, "Multiple user assigned identities exist"
            ours = headers["Metadata"] == "true" if cloud == "azure" else headers["Metadata-Flavor"]
            return (200, ANSWERS[path.partition("?")[0]]) if ours else (400, "")

        places = {"metadata_url": METADATA_URL, "api_url": METADATA_URL, "identity": identity}
        facts = BootFacts(
            "n1", provider_of(cloud), "t0", time.time() + within_s, (METADATA_URL,), **places
        )
        machine = cleanup(Machine(tmp_path / "n1", boot_script(facts), image))
        machine.serve_metadata(cleanup.enter(metadata_service(answer)), OUTSIDE)
        machine.deadline = int(facts.deadline)
        return machine.boot(), deletions

    return start


@pytest.mark.parametrize("cloud", DELETIONS)
def test_at_its_deadline_it_does_what_ends_the_bill_on_its_cloud(boot, cloud):
    machine, deletions = boot(cloud, within_s=2)
    until(lambda: machine.is_off)
    assert deletions == DELETIONS[cloud], machine.log()
    assert "its time is up" in machine.log()
    assert int((machine.folder / "off").read_text()) >= machine.deadline


def test_with_no_identity_it_powers_off_at_once_and_leaves_the_rest_to_the_reaper(boot):
    machine, deletions = boot("azure", within_s=0, identity=None)
    until(lambda: machine.is_off)
    assert deletions == []


def test_on_azure_it_stays_up_until_the_deletion_is_accepted(boot):
    machine, deletions = boot("azure", within_s=0, failures=2)
    until(lambda: machine.is_off)
    assert deletions == DELETIONS["azure"]


@pytest.mark.parametrize(
    ("reply", "words"), [((200, "not a tar"), "not in gzip format"), ((403, "expired"), "expired")]
)
def test_a_boot_that_fails_half_way_does_not_wait_for_the_deadline(boot, reply, words):
    asked = []
    machine, deletions = boot("azure", serve=lambda path: asked.append(path) or reply)
    until(lambda: machine.is_off)
    assert deletions == DELETIONS["azure"]
    paths = [path.partition("?")[0] for path in asked]
    assert paths == ["/v1/nodes/n1/supervisor", "/v1/nodes/n1/enrol"]
    assert words in machine.log()


def test_a_disk_that_can_not_be_written_does_not_save_it(boot):
    machine, deletions = boot("azure", image="mount -o remount,ro /opt")
    until(lambda: machine.is_off)
    assert deletions == DELETIONS["azure"]


def test_a_supervisor_that_keeps_dying_ends_the_machine(boot):
    image = "cd /opt; install -D /dev/null burstlane/supervisor/python; install -D /dev/stdin "
    image += (
        "burstlane/supervisor/lib/loader <<'END'\n#!/bin/sh\ncase $* in *-m*) exit 9;; esac\nEND"
    )
    machine, _ = boot("aws", image=image)
    until(lambda: machine.is_off)
    assert "its supervisor has ended" in machine.log()


def test_a_second_run_does_nothing_unless_the_machine_has_rebooted(boot):
    machine, _ = boot("aws")
    until(lambda: "Empty reply" in machine.log())
    lives = "pgrep -fc '^/bin/sh /opt/burstlane/node.sh watch'"
    assert machine.run(f"sh /lab/user-data; {lives}") == "1"
    machine.run("rm -r /run/burstlane")
    until(lambda: machine.is_off)
