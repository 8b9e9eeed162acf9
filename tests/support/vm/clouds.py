"""These are the clouds' stand-ins, with a real virtual machine behind each of their instances.

A machine boots the user data that the product sent, unchanged. It has the addresses that the
listing gives, and gets only what the account's firewall rules admit. It dies with its instance, and
when it powers off, its instance ends as that cloud's would.
"""

import json
import os
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from unittest import mock

from burstlane.clouds.catalog.types import known_types
from tests.support import aws, azure, gcp
from tests.support.aws_account import AwsAccount
from tests.support.cloud_stub import now
from tests.support.price_apis import product
from tests.support.s3 import s3_environment
from tests.support.vm.machine import Hardware
from tests.support.vm.network import Opening

# Each GPU's name and memory in MiB, as NVIDIA's driver reports them.
_AS_REPORTED = {
    "T4": ("Tesla T4", 15360),
    "A10G": ("NVIDIA A10G", 23028),
    "L4": ("NVIDIA L4", 23034),
}
_NOT_FOUND = (404, "")


@dataclass(frozen=True)
class Instance:
    """This is what the lab needs to know of one of a stand-in's instances."""

    type: str
    private_address: str
    public_address: str | None
    openings: frozenset[Opening]
    admin: str | None = None


class CloudOfMachines:
    """This class keeps the lab's machines in step with `account`, one of the stand-ins."""

    name: str

    def __init__(self, lab, account):
        self.lab, self.account = lab, account
        self.powered_off = set()  # The nodes that did so themselves.
        self.metadata_readers = set()  # The nodes that have had an answer from that service.
        self.gpus_to_lose = 0  # The next machine has this many fewer than its type promises.
        self._stopping, self._failure = threading.Event(), None
        self._nodes_on = set()
        self._thread = threading.Thread(target=self._keep_in_step, daemon=True)
        self._thread.start()

    def instances(self):
        """Return the running instances, by node."""
        raise NotImplementedError

    def answer_metadata(self, node, method, path, headers):
        raise NotImplementedError

    def close(self):
        self._stopping.set()
        self._thread.join()
        for node in self._nodes_on:
            self.lab.end(node)
        if self._failure:
            raise self._failure

    def _serve_metadata(self, node, *request):
        status, text = self.answer_metadata(node, *request)
        if status == 200:
            self.metadata_readers.add(node)
        return status, text

    def _keep_in_step(self):
        try:
            while not self._stopping.wait(0.2):
                self._step()
        except Exception as error:
            self._failure = error
            raise

    def _step(self):
        with self.account._lock:
            self.account.settle()  # A cloud finishes what it began, whether or not anybody asks.
            instances = self.instances()
            for node in self._nodes_on & instances.keys():
                self.account.consoles[node] = self.lab.machines[node].console()
                if not self.lab.machines[node].is_running:
                    self.powered_off.add(node)
                    self.account.power_off(node)
                    del instances[node]
        for node in self._nodes_on - instances.keys():
            self.lab.end(node)
            self._nodes_on.remove(node)
        for node, instance in instances.items():
            if node in self._nodes_on:
                self.lab.admit(node, instance.openings)
            else:
                self._start(node, instance)

    def _start(self, node, instance):
        gpus = known_types(self.name)[instance.type].gpus
        hardware = Hardware(nvme_disks=1)
        if gpus.number:
            hardware = Hardware(gpus.number - self.gpus_to_lose, *_AS_REPORTED[gpus.model], 1)
            self.gpus_to_lose = 0
        self.lab.start(
            node,
            self.account.user_data(node),
            hardware,
            partial(self._serve_metadata, node),
            private=instance.private_address,
            public=instance.public_address,
            openings=instance.openings,
            admin=instance.admin,
        )
        self._nodes_on.add(node)


class _PricedAccount(AwsAccount):
    """This account answers as AWS's price APIs do, for one instance type. moto's own prices are all
    but 0.
    """

    def _answer(self, call, forward):
        if call.action == "GetProducts":
            return json.dumps({"PriceList": [json.dumps(product("g4dn.xlarge", "0.615"))]})
        if call.action == "DescribeSpotPriceHistory":
            quote = {"instanceType": "g4dn.xlarge", "spotPrice": "0.2", "timestamp": now()}
            quotes = [quote | {"availabilityZone": call.region + zone} for zone in "abc"]
            return aws._listing(call.action, "spotPriceHistorySet", quotes)
        return super()._answer(call, forward)


@contextmanager
def _aws_account(lab):
    # moto would make up public addresses that belong to Amazon.
    random_address = "moto.ec2.models.elastic_network_interfaces.random_public_ip"
    with (
        mock.patch.object(aws, "Aws", _PricedAccount),
        aws.harness(lab.folder / "aws") as account,
        mock.patch(random_address, lab.network.new_public_address),
    ):
        # One login opens the account and the bucket. The harness puts the environment back.
        os.environ.update(s3_environment(0) | {"AWS_ENDPOINT_URL": account.url})
        del os.environ["AWS_REGION"]
        account.start_afresh()
        yield account


class AwsOfMachines(CloudOfMachines):
    """This puts a virtual machine behind each instance of the AWS stand-in."""

    name = "aws"

    def __init__(self, lab, account):
        self._reclaimed_at = {}
        super().__init__(lab, account)

    def give_notice(self, node):
        """Give notice, as AWS does two minutes before it takes a spot instance back."""
        self._reclaimed_at[node] = datetime.now(UTC) + timedelta(minutes=2)

    def instances(self):
        running = {}
        for node in self.account.nodes():
            if node in self._reclaimed_at and self._reclaimed_at[node] <= datetime.now(UTC):
                self.account.reclaim(node)
            elif (instance := self.account.instance(node)).state == "running":
                running[node] = instance
        return {
            node: Instance(
                instance.instance_type,
                instance.private_ip,
                instance.public_ip,
                frozenset(self._openings(node, running)),
            )
            for node, instance in running.items()
        }

    def answer_metadata(self, node, method, path, headers):
        if (method, path) == ("PUT", "/latest/api/token"):
            return 200, f"token-of-{node}"
        if headers["X-aws-ec2-metadata-token"] != f"token-of-{node}":
            return 401, ""
        if path == "/latest/user-data":
            return 200, self.account.user_data(node)
        if path == "/latest/meta-data/spot/instance-action" and node in self._reclaimed_at:
            moment = f"{self._reclaimed_at[node]:%Y-%m-%dT%H:%M:%SZ}"
            return 200, json.dumps({"action": "terminate", "time": moment})
        return _NOT_FOUND

    def _groups(self, node):
        launches = self.account.sent("RunInstances")
        launch = next(call.parameters for call in launches if node in call.parameters.values())
        return {value for key, value in launch.items() if ".SecurityGroupId." in key}

    def _openings(self, node, running):
        for group in self._groups(node):
            for rule in self.account.backend().get_security_group_from_id(group).ingress_rules:
                sources = [rule.ip_range["CidrIp"]] if "CidrIp" in rule.ip_range else []
                sources += [
                    instance.private_ip
                    for other, instance in running.items()
                    if rule.source_group.get("GroupId") in self._groups(other)
                ]
                for source in sources:
                    if rule.ip_protocol == "-1":
                        yield Opening(source)
                    elif rule.ip_protocol in ("tcp", "udp"):
                        yield Opening(source, rule.ip_protocol, (rule.from_port, rule.to_port))


class GcpOfMachines(CloudOfMachines):
    """The lab's image has no guest agent of Google's, so cloud-init runs the startup script."""

    name = "gcp"

    def instances(self):
        found = {}
        for instance in self.account.instances.values():
            if instance["status"] == "RUNNING":
                node, interface = (
                    instance["labels"]["burstlane-node"],
                    instance["networkInterfaces"][0],
                )
                found[node] = Instance(
                    instance["machineType"].rpartition("/")[2],
                    interface["networkIP"],
                    interface.get("accessConfigs", [{}])[0].get("natIP"),
                    _ssh_openings(self, node),
                )
        return found

    def answer_metadata(self, node, method, path, headers):
        if headers["Metadata-Flavor"] != "Google":
            return 403, ""
        answers = {"preempted": "FALSE", "maintenance-event": "NONE"}
        key = path.removeprefix("/computeMetadata/v1/instance/")
        return (200, answers[key]) if key in answers else _NOT_FOUND


class AzureOfMachines(CloudOfMachines):
    """This puts a virtual machine behind each instance of the Azure stand-in."""

    name = "azure"

    def instances(self):
        found = {}
        for node in (node for kind, node in self.account.billing() if kind == "machine"):
            machine = self.account.part(node)["properties"]
            if machine["provisioningState"] == "Succeeded" and node not in self.powered_off:
                interface = self.account.part(node, "interface")["properties"]
                found[node] = Instance(
                    machine["hardwareProfile"]["vmSize"],
                    interface["ipConfigurations"][0]["properties"]["privateIPAddress"],
                    self.account.part(node, "address")["properties"]["ipAddress"],
                    _ssh_openings(self, node),
                    machine["osProfile"]["adminUsername"],
                )
        return found

    def answer_metadata(self, node, method, path, headers):
        if headers["Metadata"] != "true":
            return 400, ""
        if path.startswith("/metadata/scheduledevents?"):
            return 200, json.dumps({"DocumentIncarnation": 0, "Events": []})
        return _NOT_FOUND


def _ssh_openings(cloud, node):
    """These clouds' rules have priorities, so the stand-in is asked about home's own address."""
    address = cloud.lab.network.home_address
    is_admitted = cloud.account.reaches_ssh(node, address)
    return frozenset([Opening(address, "tcp", (22, 22))] if is_admitted else [])


@contextmanager
def cloud_of_machines(lab, name):
    """Serve the cloud's API on home's loopback, and set this process's environment for it."""
    opening_account, kind = {
        "aws": (_aws_account(lab), AwsOfMachines),
        "gcp": (gcp.harness(lab.folder / name), GcpOfMachines),
        "azure": (azure.harness(lab.folder / name), AzureOfMachines),
    }[name]
    with (
        lab.network.home.entered(),
        opening_account as account,
        closing(kind(lab, account)) as cloud,
    ):
        yield cloud
