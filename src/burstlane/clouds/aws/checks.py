"""This module finds out whether a pool could launch, without launching."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from burstlane.clouds.aws.access import Access, AwsError
from burstlane.clouds.aws.names import REAPER
from burstlane.clouds.aws.region import Item, Region, where
from burstlane.clouds.checks import priced, with_times
from burstlane.clouds.cloud import CloudError, Finding
from burstlane.clouds.prepaid import Reservations
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Offer
from burstlane.model.providers.aws import AwsPool

# Service Quotas' codes, which count vCPUs.
_QUOTAS = {
    ("P", "on-demand"): "L-417A185B",
    ("P", "spot"): "L-7212CCBC",
    ("G and VT", "on-demand"): "L-DB2E81BA",
    ("G and VT", "spot"): "L-3819A6DF",
    ("Standard", "on-demand"): "L-1216C47A",
    ("Standard", "spot"): "L-34B43A08",
}
_ADD_REAPER = "Run `burstlane connect aws`, or apply what `burstlane export terraform` writes."
_EXPORT = "Apply what `burstlane export terraform` writes."


def quota_family(instance_type: str) -> str | None:
    letters = re.split(r"[\d-]", instance_type)[0]
    if letters in ("g", "gr", "vt"):
        return "G and VT"
    if letters == "p":
        return "P"
    return "Standard" if letters in (*"acdhimrtz", "im", "is") else None


class Checks:
    """These are the read-only checks of one AWS pool."""

    def __init__(
        self, pool: AwsPool, access: Access, region: Region, reservations: Reservations
    ) -> None:
        self._reservations = reservations
        self._pool, self._access, self._region = pool, access, region

    def run(
        self, offers_of: Callable[[], Sequence[Offer]], trial: Callable[[Offer], Item]
    ) -> list[Finding]:
        """Run every check. `trial` returns the request that a launch of an offer would send."""
        findings = _guarded("credentials", self._credentials)
        if findings[0].level != "ok":
            return findings
        offers: list[Offer] = []

        def prices() -> Iterator[Finding]:
            offers.extend(offers_of())
            yield priced(self._pool, offers, "offers")

        findings += _guarded("network", self._network) + _guarded("offers", prices)
        findings += _guarded("firewall", self._firewall)
        findings += _guarded("launch", partial(self._launch, offers, trial))
        findings += _guarded("quota", partial(self._quotas, offers))
        findings += _guarded("reservations", self._reservations.findings)
        return findings + _guarded("reaper", self._reaper)

    def _credentials(self) -> Iterator[Finding]:
        arn = self._access.call("sts", "get_caller_identity")["Arn"]
        yield Finding("credentials", "ok", f"AWS knows the server as {arn}.")
        if arn.endswith(":root"):
            yield Finding("credentials", "warning", "They are the account's root.", _EXPORT)

    def _network(self) -> Iterator[Finding]:
        """Check that each of the pool's subnets has a route out."""
        subnets = self._region.subnets()
        networks = {subnet["VpcId"] for subnet in subnets.values()}
        tables = self._access.listing(
            "ec2", "describe_route_tables", "RouteTables", Filters=where(vpc_id=networks)
        )
        closed = [
            subnet["SubnetId"] for subnet in subnets.values() if not self._leads_out(subnet, tables)
        ]
        if closed:
            detail = f"No route leads out of {', '.join(closed)}, so a node there can't reach home."
            fix = "Add a NAT gateway, VPN or transit gateway, or set `public_address: true`."
            yield Finding("network", "failure", detail, fix)
        else:
            yield Finding("network", "ok", f"Subnets with a way out: {', '.join(subnets)}.")

    def _firewall(self) -> Iterator[Finding]:
        """Check that there is a group in which to open port 22, and that a gang's members are
        admitted.
        """
        if not self._pool.direct:
            return
        if not (names := self._pool.aws.security_groups):
            detail = "The pool has no security group in which to open port 22 to the server."
            fix = "Run `burstlane connect aws`, or set `aws.security_groups`."
            yield Finding("firewall", "failure", detail, fix)
            return
        groups = self._access.call("ec2", "describe_security_groups", GroupIds=names)
        peers = {
            pair["GroupId"]
            for group in groups["SecurityGroups"]
            for rule in group["IpPermissions"]
            for pair in rule["UserIdGroupPairs"]
            if rule["IpProtocol"] == "-1"
        }
        if peers & set(names):
            yield Finding("firewall", "ok", f"Nodes in {names[0]} reach each other on all ports.")
        else:
            detail = "No rule lets the nodes reach each other on all ports, so a gang would hang."
            fix = (
                f"aws ec2 authorize-security-group-ingress --region {self._access.region} "
                f"--group-id {names[0]} --protocol all --source-group {names[0]}"
            )
            yield Finding("firewall", "warning", detail, fix)

    def _leads_out(self, subnet: Item, tables: Iterable[Item]) -> bool:
        """Return whether the subnet's own route table, or else the main one, has a usable
        way out.
        """
        ours = [table for table in tables if table["VpcId"] == subnet["VpcId"]]

        def with_(key: str, value: object) -> list[Item]:
            return [
                table
                for table in ours
                if any(one.get(key) == value for one in table["Associations"])
            ]

        for table in with_("SubnetId", subnet["SubnetId"]) or with_("Main", True):
            for route in table["Routes"]:
                gateway = route.get("GatewayId") or ""
                useless = gateway == "local" or gateway.startswith("vpce-")
                useless |= gateway.startswith("igw-") and not self._pool.public_address
                if not useless and route.get("State") != "blackhole":
                    return True
        return False

    def _launch(self, offers: Sequence[Offer], trial: Callable[[Offer], Item]) -> Iterator[Finding]:
        """Make a dry run for each image and market, in which AWS checks the request and the
        rights.
        """
        kinds = {
            (bool(offer.shape.gpus), offer.market): offer
            for offer in reversed(offers)
            if not offer.prepaid
        }
        for offer in kinds.values():
            request = trial(offer)
            try:
                self._access.call("ec2", "run_instances", **request, DryRun=True)
            except AwsError as error:
                if error.code != "DryRunOperation":
                    raise
            what = f"{offer.market} {offer.type} from {request['ImageId']}"
            yield Finding("launch", "ok", f"A dry run of {what} is accepted.")

    def _quotas(self, offers: Sequence[Offer]) -> Iterator[Finding]:
        """Compare the vCPU quota of each instance family and market with what the pool's
        cap needs.
        """
        groups: defaultdict[tuple[str, str], list[Offer]] = defaultdict(list)
        for offer in offers:
            if (family := quota_family(offer.type)) and self._nodes_at_cap(offer):
                groups[family, offer.market].append(offer)
        usable, found = False, []
        for (family, market), group in sorted(groups.items()):
            code = _QUOTAS[family, market]
            reply = self._access.call(
                "service-quotas", "get_service_quota", ServiceCode="ec2", QuotaCode=code
            )
            limit = int(reply["Quota"]["Value"])
            one = min(offer.shape.millicpus for offer in group) // 1000
            needed = min(self._vcpus_at_cap(offer) for offer in group)
            usable |= limit >= one
            detail = f"The quota for {market} {family} instances is {limit} vCPUs"
            if limit >= needed:
                found.append(Finding("quota", "ok", f"{detail}."))
                continue
            short = "too few for one node" if limit < one else "too few to reach the pool's cap"
            fix = (
                f"aws service-quotas request-service-quota-increase --region {self._access.region} "
                f"--service-code ec2 --quota-code {code} --desired-value {needed}"
            )
            found.append(Finding("quota", "warning", f"{detail}, {short}.", fix))
        yield from found
        if found and not usable:
            yield Finding("quota", "failure", "No quota allows a single node.", found[0].fix)

    def _nodes_at_cap(self, offer: Offer) -> int:
        gpus = offer.shape.gpus
        return self._pool.max_gpus // gpus if gpus else self._pool.max_cpu_nodes

    def _vcpus_at_cap(self, offer: Offer) -> int:
        return math.ceil(self._nodes_at_cap(offer) * offer.shape.millicpus / 1000)

    def _reaper(self) -> Iterator[Finding]:
        """Check that the region's reaper is installed and switched on."""
        try:
            rule = self._access.call("events", "describe_rule", Name=REAPER)
            targets = self._access.call("events", "list_targets_by_rule", Rule=REAPER)["Targets"]
            state = "" if rule["State"].startswith("ENABLED") and targets else "is switched off"
        except AwsError as error:
            if error.code != "ResourceNotFoundException":
                raise
            state = "is not installed"
        if state:
            detail = (
                f"The reaper {state} in {self._access.region}. For a node that hangs, budgets "
                "depend on the controller."
            )
            yield Finding("reaper", "warning", detail, _ADD_REAPER)
        else:
            yield Finding("reaper", "ok", f"The reaper runs at {rule['ScheduleExpression']}.")


def _guarded(name: str, check: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """Run a check, and turn an error of ours, which is a cause and then its fix, into a finding."""
    began = time.monotonic()
    try:
        return list(with_times(check()))
    except BurstlaneError as error:
        cause, _, fix = str(error).rpartition(". ")
        if not cause:
            cause, fix = fix.rstrip("."), "Correct the pool's keys, or try again later."
        # Not being allowed to look at these does not stop a launch.
        optional = name in ("quota", "reaper", "reservations") and isinstance(error, CloudError)
        return [
            Finding(
                name,
                "warning" if optional else "failure",
                f"{cause}.",
                fix,
                round(time.monotonic() - began, 2),
            )
        ]
