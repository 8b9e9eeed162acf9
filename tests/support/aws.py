"""This is AWS on loopback: moto, behind a front that keeps the documented rules that moto does not.

Those are client tokens, capacity, quota, reservations, paging, late visibility, the limits on tags
and user data, and the shapes of errors. It also records every call.
"""

import base64
import gc
import io
import json
import os
import re
import threading
import uuid
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from ipaddress import ip_address, ip_network
from operator import attrgetter
from unittest import mock
from urllib.parse import parse_qsl, urlencode
from xml.etree import ElementTree

from burstlane.clouds.aws.names import CPU_IMAGE, GPU_IMAGE
from burstlane.model.config.config import Config
from tests.support.parts import missing

ACCOUNT = "123456789012"
LONDON = "eu-west-2"
PAGE = 2
PRICES = """\
cloud,region,instance_type,gpu_model,gpu_count,vcpus,memory_gib,on_demand_usd_h,spot_usd_h
aws,eu-west-2,g5.xlarge,A10G,1,4,16,1.30,0.50
aws,eu-west-2,g5.2xlarge,A10G,1,8,32,1.55,0.60
aws,eu-west-2,p4d.24xlarge,A100,8,96,1152,28.00,14.00
aws,eu-west-1,g5.xlarge,A10G,1,4,16,1.60,0.70
aws,eu-central-2,g5.xlarge,A10G,1,4,16,0.30,0.15
aws,us-east-1,g5.xlarge,A10G,1,4,16,0.20,0.10
"""
_XMLNS = "http://ec2.amazonaws.com/doc/2016-11-15/"
_PAGED = {
    "DescribeInstances": "reservationSet",
    "DescribeVolumes": "volumeSet",
    "DescribeNetworkInterfaces": "networkInterfaceSet",
}


@dataclass
class Call:
    """This is one request that the stand-in has received."""

    service: str
    region: str
    action: str
    parameters: dict
    access_key: str
    resource_tags: dict  # of what it acts on, as they stood
    error: str | None = None

    def tags_for(self, kind):
        """Return the tags that a RunInstances asks for on one kind of resource."""
        given = self.parameters
        for key, value in given.items():
            if key.endswith(".ResourceType") and value == kind:
                return self.tags_under(key.removesuffix("ResourceType"))
        return {}

    def tags_under(self, prefix):
        pattern = re.compile(re.escape(prefix) + r"Tag\.\d+\.Key")
        given = self.parameters
        return {
            given[key]: given.get(key[:-3] + "Value", "") for key in given if pattern.fullmatch(key)
        }


class Refusal(Exception):
    """A test raises this to have the stand-in answer with one of AWS's errors."""

    def __init__(self, code, status=400, message="See the documentation."):
        self.code, self.status, self.message = code, status, message


@cache
def _moto():
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app

    return DomainDispatcherApplication(create_backend_app)


class Aws:
    """This is one AWS account, whose calls a test can read and whose faults it can set."""

    pool = "london"
    env = {  # noqa: RUF012
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }

    def __init__(self, folder):
        self.folder, self.url = folder, ""
        self._lock = threading.RLock()
        self._regions = {}
        (folder / "aws-prices.csv").write_text(PRICES)
        self.reset()

    # Setting up

    def reset(self):
        with self._lock:
            for region in self._regions:
                ec2 = self.backend(region)
                for instance in self.instances(region):
                    instance.terminate()
                for resources in (ec2.reservations, ec2.volumes, ec2.enis):
                    resources.clear()
                # moto reads all of these for each resource that it lists.
                for name in [
                    resource for resource in ec2.tags if resource.startswith(("i-", "vol-", "eni-"))
                ]:
                    del ec2.tags[name]
            self.calls = []
            self.late = False  # whether new instances stay unseen until `settle`
            self.not_sold = set()  # (type, zone)
            self.reservations = {}  # by id, as `reserve` makes them
            self.quotas = {}  # vCPUs by code
            self.consoles = {}  # each node's serial log
            self.on_call = lambda call: None  # may raise Refusal
            self.after_call = lambda call: None  # the same, once it has taken effect
            self._tokens, self._hidden = {}, set()
            self._stock, self._quota, self._throttled, self._denied = None, {}, False, False

    def backend(self, region=LONDON):
        from moto.ec2.models import ec2_backends

        return ec2_backends[ACCOUNT][region]

    def pool_keys(self, region=LONDON):
        if region not in self._regions:
            ec2 = self.backend(region)
            vpc = ec2.create_vpc("10.0.0.0/16").id
            subnets = [
                ec2.create_subnet(vpc, f"10.0.{n}.0/24", availability_zone=region + letter).id
                for n, letter in enumerate("ab")
            ]
            self._regions[region] = {"network": vpc, "subnets": subnets}
        keys = {"cloud": "aws", "region": region, "endpoint": self.url, "poll_interval": 0}
        return keys | {"types": ["g5.xlarge"]} | self._regions[region]

    def direct_keys(self):
        """Return what makes the pool one of direct nodes, with a security group that is new."""
        network = self.pool_keys()["network"]
        group = self.backend().create_security_group(uuid.uuid4().hex, "nodes", network)
        return {"joins": None, "aws": {"security_groups": [group.id]}}

    def top_keys(self):
        return {"prices": {"api": False, "file": str(self.folder / "aws-prices.csv")}}

    def config(self, **keys):
        london = self.pool_keys() | {"joins": "home", "max_gpus": 8} | keys
        pools = {"home": {"engine": "slurm", "country": "GB"}, self.pool: london}
        return Config.model_validate(self.top_keys() | {"pools": pools})

    def cloud(self, installation="ours", **keys):
        from burstlane.clouds.aws.cloud import AwsCloud

        return AwsCloud(self.pool, self.config(**keys), self.folder, installation)

    def client(self, service, region=LONDON):
        import boto3

        return boto3.client(service, region, endpoint_url=self.url)

    def image(self, region=LONDON):
        return next(image.id for image in self.backend(region).amis.values() if not image.platform)

    # What is so

    def instances(self, region=None):
        regions = [region] if region else self._regions
        found = [instance for name in regions for instance in self.backend(name).all_instances()]
        return [instance for instance in found if instance.state != "terminated"]

    def nodes(self, region=None):
        return sorted(
            _tags(instance).get("burstlane-node", "") for instance in self.instances(region)
        )

    def instance(self, node):
        return next(
            instance
            for instance in self.instances()
            if _tags(instance).get("burstlane-node") == node
        )

    def billing(self):
        found = [("machine", instance) for instance in self.instances()]
        for region in self._regions:
            found += [("disk", disk) for disk in self.backend(region).volumes.values()]
            found += [("interface", interface) for interface in self.backend(region).enis.values()]
        return sorted((kind, _tags(resource).get("burstlane-node", "")) for kind, resource in found)

    def reaches_ssh(self, node, source):
        group = self._launch_of(node).parameters["NetworkInterface.1.SecurityGroupId.1"]
        rules = self.backend().get_security_group_from_id(group).ingress_rules
        return any(
            ip_address(source) in ip_network(rule.ip_range["CidrIp"])
            for rule in rules
            if rule.ip_range and rule.from_port == rule.to_port == 22
        )

    def sent(self, action):
        return [call for call in self.calls if call.action == action]

    def user_data(self, node):
        return base64.b64decode(self._launch_of(node).parameters["UserData"]).decode()

    # What happens

    def reserve(self, name, nodes, *, used=0, ends_at=None):
        """Return the pool's `reservations`. One with an end is a Capacity Block."""
        held = {"instanceType": "g5.xlarge", "availabilityZone": f"{LONDON}b"}
        held |= {"totalInstanceCount": nodes, "availableInstanceCount": nodes - used}
        if ends_at:
            end = datetime.fromtimestamp(ends_at, UTC).isoformat()
            held |= {"reservationType": "capacity-block", "endDate": end}
        self.reservations[name] = held
        return {"g5.xlarge": [name]}

    def is_prepaid(self, node):
        return any("ReservationId" in key for key in self._launch_of(node).parameters)

    def _launch_of(self, node):
        launches = [call for call in self.sent("RunInstances") if not call.error]
        return next(
            call for call in launches if call.tags_for("instance").get("burstlane-node") == node
        )

    def sell_out(self, after=0):
        self._stock = after

    def limit_quota(self, machines, region=LONDON):
        self._quota[region] = machines

    def throttle(self, on):
        self._throttled = on

    def deny(self, on):
        self._denied = on

    def settle(self):
        self._hidden.clear()

    def reclaim(self, node):
        self._end(node, "Server.SpotInstanceTermination")

    def power_off(self, node):
        """Shut the machine down, as `poweroff` in the guest does."""
        if self.instance(node).instance_initiated_shutdown_behavior == "terminate":
            self._end(node, "Client.InstanceInitiatedShutdown")
        else:
            self.instance(node).stop()

    def strand(self, node):
        with self._lock:
            instance = self.instance(node)
            for _, device in instance.get_block_device_mapping:
                device.delete_on_termination = False
            for interface in instance.nics.values():
                interface.delete_on_termination = False
            instance.terminate()
            for interface in instance.nics.values():
                interface.status = "available"

    def _end(self, node, code):
        with self._lock:
            instance = self.instance(node)
            instance.terminate()
            instance.state_reason.code = instance.state_reason.message = code
            instance._reason = ""

    # The front

    def __call__(self, environ, start_response):
        from werkzeug.wrappers import Request, Response

        body = Request(environ).get_data()
        scope = re.search(r"Credential=(.+?)/\d+/([\w-]+)/([\w-]+)/", environ["HTTP_AUTHORIZATION"])
        key, region, service = scope.groups()
        if target := environ.get("HTTP_X_AMZ_TARGET"):
            action, parameters = target.rpartition(".")[2], json.loads(body or "{}")
        else:
            parameters = dict(parse_qsl(body.decode("latin-1"), keep_blank_values=True))
            action = parameters.get("Action", environ["REQUEST_METHOD"])

        def forward(changed=None):
            sent = body if changed is None else urlencode(changed).encode()
            rest = {"wsgi.input": io.BytesIO(sent), "CONTENT_LENGTH": str(len(sent))}
            fresh = {name: value for name, value in environ.items() if name != "werkzeug.request"}
            return Response.from_app(_moto(), fresh | rest, buffered=True)

        with self._lock:
            call = Call(service, region, action, parameters, key, self._tags_of(region, parameters))
            self.calls.append(call)
            try:
                reply = self._answer(call, forward)
                self.after_call(call)
            except Refusal as refusal:
                call.error = refusal.code
                reply = Response(_error(refusal, service, bool(target)), refusal.status)
        reply = Response(reply) if isinstance(reply, str | bytes) else reply
        return reply(environ, start_response)

    def _tags_of(self, region, parameters):
        for key in ("InstanceId", "InstanceId.1", "ResourceId.1", "VolumeId", "NetworkInterfaceId"):
            if key in parameters:
                return dict(self.backend(region).tags.get(parameters[key], {}))
        return {}

    def _answer(self, call, forward):
        given = call.parameters
        if self._denied:
            raise Refusal("AuthFailure" if call.service == "ec2" else "InvalidClientTokenId", 401)
        if self._throttled:
            raise Refusal("RequestLimitExceeded" if call.service == "ec2" else "Throttling", 503)
        self.on_call(call)
        if call.action == "GetParameter" and given["Name"] in (GPU_IMAGE, CPU_IMAGE):
            return json.dumps({"Parameter": {"Value": self.image(call.region)}})
        if call.action == "GetServiceQuota":
            return json.dumps({"Quota": {"Value": self.quotas.get(given["QuotaCode"], 64)}})
        if call.service != "ec2":
            return forward()
        if self._hidden & {given.get("InstanceId.1"), given.get("ResourceId.1")}:
            raise Refusal("InvalidInstanceID.NotFound")
        if call.action == "TerminateInstances":
            known = self.backend(call.region).get_instance_by_id(given["InstanceId.1"])
            if known and known.state == "terminated":  # moto fails the second time.
                return _listing(call.action, "instancesSet", [])
        if call.action == "GetConsoleOutput" and (node := call.resource_tags.get("burstlane-node")):
            output = base64.b64encode(self.consoles.get(node, "").encode()).decode()
            return f"<GetConsoleOutputResponse><output>{output}</output></GetConsoleOutputResponse>"
        if call.action == "RunInstances":
            return self._run(call, forward)
        if call.action in _PAGED:
            unpaged = {
                key: value for key, value in given.items() if key not in ("MaxResults", "NextToken")
            }
            return self._page(call, forward(unpaged))
        if call.action == "DescribeInstanceTypeOfferings":
            types = [value for key, value in given.items() if ".Value." in key]
            sold = {(kind, call.region + zone) for kind in types for zone in "abc"} - self.not_sold
            items = [{"instanceType": name, "location": zone} for name, zone in sold]
            return _listing(call.action, "instanceTypeOfferingSet", items)
        if call.action == "DescribeCapacityReservations":
            items = [
                {"capacityReservationId": name} | held for name, held in self.reservations.items()
            ]
            return _listing(call.action, "capacityReservationSet", items)
        return forward()

    def _run(self, call, forward):
        given, ec2 = call.parameters, self.backend(call.region)
        _check_limits(call)
        if given.get("DryRun") == "true" or "NetworkInterface.1.SubnetId" not in given:
            return forward()
        zone = ec2.get_subnet(given["NetworkInterface.1.SubnetId"]).availability_zone
        token = (zone, given["ClientToken"])  # With a subnet named, its scope is the zone.
        if token in self._tokens:
            first, name, reply = self._tokens[token]
            if first != given:
                raise Refusal("IdempotentParameterMismatch")
            state = f"<name>{ec2.get_instance(name).state}</name>"
            return re.sub(r"<name>(pending|running)</name>", state, reply)
        self._take_capacity(call, zone)
        reply = forward()
        if reply.status_code == 200:
            text = reply.get_data(as_text=True)
            name = re.search(r"<instanceId>([^<]+)", text)[1]
            self._tokens[token] = given, name, text
            for interface in ec2.get_instance(name).nics.values():
                interface.add_tags(call.tags_for("network-interface"))
                wish = given.get("NetworkInterface.1.DeleteOnTermination")
                interface.delete_on_termination = wish == "true"
            if self.late:
                self._hidden.add(name)
        return reply

    def _take_capacity(self, call, zone):
        given = call.parameters
        target = "CapacityReservationSpecification.CapacityReservationTarget.CapacityReservationId"
        if name := given.get(target):
            held = self.reservations[name]
            is_block = given.get("InstanceMarketOptions.MarketType") == "capacity-block"
            asked = (given["InstanceType"], zone, is_block)
            if asked != (held["instanceType"], held["availabilityZone"], "endDate" in held):
                raise Refusal("InvalidParameterValue")
            if not held["availableInstanceCount"]:
                raise Refusal("ReservationCapacityExceeded")
            held["availableInstanceCount"] -= 1
            return
        if (given["InstanceType"], zone) in self.not_sold:
            raise Refusal("Unsupported")
        if len(self.instances(call.region)) >= self._quota.get(call.region, 1000):
            spot = "InstanceMarketOptions.MarketType" in given
            raise Refusal("MaxSpotInstanceCountExceeded" if spot else "VcpuLimitExceeded")
        if self._stock == 0:
            raise Refusal("InsufficientInstanceCapacity", 500)
        self._stock = self._stock and self._stock - 1

    def _page(self, call, reply):
        if reply.status_code != 200:
            return reply
        root = ElementTree.fromstring(reply.get_data())
        listing = root.find("{*}" + _PAGED[call.action])
        if listing is None:
            return reply
        seen = [item for item in listing if item.findtext(".//{*}instanceId") not in self._hidden]
        start = int(call.parameters.get("NextToken", 0))
        listing[:] = seen[start : start + PAGE]
        if start + PAGE < len(seen):
            ElementTree.SubElement(root, "nextToken").text = str(start + PAGE)
        return ElementTree.tostring(root)


def _tags(resource):
    return {tag["key"]: tag["value"] for tag in resource.get_tags()}


def _check_limits(call):
    given = call.parameters
    if len(base64.b64decode(given.get("UserData", ""))) > 16 * 1024:
        raise Refusal("InvalidParameterValue", message="User data is limited to 16384 bytes")
    if len(given["ClientToken"]) > 64 or not given["ClientToken"].isascii():
        raise Refusal("InvalidParameterValue", message="ClientToken")
    mibps, iops = (given.get(f"BlockDeviceMapping.1.Ebs.{key}") for key in ("Throughput", "Iops"))
    if mibps and not 125 <= int(mibps) <= int(iops or 3000) / 4:
        raise Refusal("InvalidParameterValue", message="Throughput to iops ratio is too high")
    tags = call.tags_for("instance")
    if len(tags) > 50:
        raise Refusal("TagLimitExceeded")
    if any(
        len(key) > 127 or len(value) > 256 or key.startswith("aws:") for key, value in tags.items()
    ):
        raise Refusal("InvalidParameterValue", message="Tag")
    if call.tags_for("spot-instances-request") and "InstanceMarketOptions.MarketType" not in given:
        raise Refusal("InvalidParameterValue", message="No spot request is being made")


def _listing(action, name, items):
    rows = ("".join(f"<{key}>{value}</{key}>" for key, value in item.items()) for item in items)
    body = "".join(f"<item>{row}</item>" for row in rows)
    return f'<{action}Response xmlns="{_XMLNS}"><{name}>{body}</{name}></{action}Response>'


def _error(refusal, service, as_json):
    if as_json:
        return json.dumps({"__type": refusal.code, "message": refusal.message})
    error = f"<Error><Code>{refusal.code}</Code><Message>{refusal.message}</Message></Error>"
    if service == "ec2":
        return f"<Response><Errors>{error}</Errors><RequestID>1</RequestID></Response>"
    return f"<ErrorResponse>{error}</ErrorResponse>"


@cache
def _memos():
    """Return caches for what botocore works out again for each client, and moto for each call."""
    from botocore.client import ClientCreator
    from botocore.hooks import EventAliaser
    from moto.core.utils import method_names_from_class

    def memo(work, key):
        known = {}

        def remembered(owner, argument):
            if key(argument) not in known:
                known[key(argument)] = work(owner, argument)
            return copy(known[key(argument)])

        return remembered

    return {
        "botocore.client.ClientCreator._create_methods": memo(
            ClientCreator._create_methods, attrgetter("service_name")
        ),
        "botocore.hooks.EventAliaser._alias_event_name": memo(EventAliaser._alias_event_name, str),
        "moto.core.responses.method_names_from_class": cache(method_names_from_class),
    }


@contextmanager
def harness(folder):
    try:
        from werkzeug.serving import WSGIRequestHandler, make_server

        _moto()
    except ImportError:
        missing("moto")
    from moto.events.models import events_backends

    # moto's accounts last as long as the process, so an earlier test's reaper would still be there.
    events_backends.reset()

    class Quiet(WSGIRequestHandler):
        def log(self, *arguments):
            pass

    folder.mkdir(parents=True, exist_ok=True)
    aws = Aws(folder)
    server = make_server("127.0.0.1", 0, aws, threaded=True, request_handler=Quiet)
    aws.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        with mock.patch.dict(os.environ, aws.env), ExitStack() as patches:
            for target, remembered in _memos().items():
                patches.enter_context(mock.patch(target, remembered))
            for name in [
                variable
                for variable in os.environ
                if variable.startswith("AWS_") and variable not in aws.env
            ]:
                del os.environ[name]
            aws.pool_keys()
            aws.reset()
            gc.freeze()  # moto's tables are large, and each full collection would walk them.
            yield aws
    finally:
        aws.reset()
        server.shutdown()
        server.server_close()
