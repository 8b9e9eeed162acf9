"""This module creates a pool's security group, and a network for the accounts that have no
default one.
"""

from burstlane.clouds.aws.connect.account import AwsAccount
from burstlane.clouds.aws.region import Item
from burstlane.clouds.cloud import CloudError
from burstlane.clouds.connector import Keys, resource_name
from burstlane.model.providers.aws import AwsPool

# EC2 takes a moment to show what it has just made, and to let go of what it has just deleted.
_NEW = ("NotFound",)
_IN_USE = ("DependencyViolation",)
_ANYWHERE = "0.0.0.0/0"
_RANGE = "10.213.{}.0/{}"


class AwsNetwork:
    """A VPC with a public subnet in each zone."""

    cost = "free"
    holds_data = False

    def __init__(self, account: AwsAccount, pool: AwsPool) -> None:
        self._account, self._pool = account, pool
        self._name, self._mark = resource_name(pool), pool.connected or ""
        self.created_id: str | None = None  # A listing may not show a new VPC yet.
        self.description = f"a VPC, {self._name}, as the region has no default one that leads out"
        actions = "CreateVpc CreateSubnet CreateInternetGateway AttachInternetGateway CreateRoute"
        self.rights = {"*": [f"ec2:{action}" for action in actions.split()]}

    def is_needed(self) -> bool:
        if self.exists():
            return True
        if self._pool.network or self._pool.subnets:
            return False
        return _default_network(self._account) is None

    def id(self) -> str | None:
        found = self._account.describe("vpcs", mark=self._mark)
        return found[0]["VpcId"] if found else None

    def exists(self) -> bool:
        return self.id() is not None

    def create(self) -> Keys:
        account = self._account
        network = self.id() or self._create("vpc", CidrBlock=_RANGE.format(0, 16))
        self._create_subnets(network)
        gateways = account.describe("internet_gateways", mark=self._mark)
        gateway = gateways[0]["InternetGatewayId"] if gateways else self._create("internet-gateway")
        if not (gateways and gateways[0].get("Attachments")):
            attachment = {"InternetGatewayId": gateway, "VpcId": network}
            account.call("ec2", "attach_internet_gateway", wait_out=_NEW, **attachment)
        (table,) = _main_route_tables(account, network)
        if not _leads_out(table):
            route = {"DestinationCidrBlock": _ANYWHERE, "GatewayId": gateway}
            account.call(
                "ec2", "create_route", wait_out=_NEW, RouteTableId=table["RouteTableId"], **route
            )
        self.created_id = network
        return {"network": network}

    def remove(self) -> None:
        account = self._account
        for gateway in account.describe("internet_gateways", mark=self._mark):
            named = {"InternetGatewayId": gateway["InternetGatewayId"]}
            for attachment in gateway.get("Attachments", ()):
                attached = named | {"VpcId": attachment["VpcId"]}
                account.find("ec2", "detach_internet_gateway", wait_out=_IN_USE, **attached)
            account.find("ec2", "delete_internet_gateway", wait_out=_IN_USE, **named)
        for subnet in account.describe("subnets", mark=self._mark):
            account.find("ec2", "delete_subnet", wait_out=_IN_USE, SubnetId=subnet["SubnetId"])
        if network := self.id():
            account.find("ec2", "delete_vpc", wait_out=_IN_USE, VpcId=network)

    def _create_subnets(self, network: str) -> None:
        account = self._account
        served = {
            subnet["AvailabilityZone"] for subnet in account.describe("subnets", vpc_id=network)
        }
        zones = account.call("ec2", "describe_availability_zones")["AvailabilityZones"]
        for zone in sorted(zone["ZoneName"] for zone in zones if zone["State"] == "available"):
            # A Local Zone has a longer name, and may lie in another country.
            if zone[:-1] == account.region and zone not in served:
                addresses = _RANGE.format(16 * (ord(zone[-1]) - ord("a")), 20)
                self._create("subnet", VpcId=network, AvailabilityZone=zone, CidrBlock=addresses)

    def _create(self, kind: str, **parameters: str) -> str:
        tags = self._account.tagged(kind, self._name)
        method, key = f"create_{kind.replace('-', '_')}", kind.title().replace("-", "")
        made = self._account.call(
            "ec2", method, wait_out=_NEW, TagSpecifications=tags, **parameters
        )
        return str(made[key][f"{key}Id"])


class SecurityGroup:
    """This group lets the nodes reach each other. The server opens port 22 to its own address
    later.
    """

    cost = "free"
    holds_data = False
    rights = {"*": ["ec2:CreateSecurityGroup", "ec2:CreateTags"]}  # noqa: RUF012

    def __init__(self, account: AwsAccount, pool: AwsPool, network: AwsNetwork) -> None:
        self._account, self._pool, self._network = account, pool, network
        self._name = resource_name(pool)
        self.description = f"a security group, {self._name}: SSH from your server's address alone"

    def id(self) -> str | None:
        found = self._account.describe("security_groups", group_name=self._name)
        return found[0]["GroupId"] if found else None

    def exists(self) -> bool:
        return self.id() is not None

    def create(self) -> Keys:
        account = self._account
        if (group := self.id()) is None:
            group = account.call(
                *("ec2", "create_security_group"),
                wait_out=_NEW,
                GroupName=self._name,
                Description="burstlane nodes",
                VpcId=self._network_id(),
                TagSpecifications=account.tagged("security-group", self._name),
            )["GroupId"]
        account.ensure(
            *("ec2", "authorize_security_group_ingress"),
            done="InvalidPermission.Duplicate",
            wait_out=_NEW,
            GroupId=group,
            IpPermissions=[{"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}],
        )
        # The server edits the first group. One that has been deleted would fail every launch.
        listed = [other for other in self._pool.aws.security_groups if other != group]
        others = account.describe("security_groups", group_id=listed) if listed else []
        return {"aws": {"security_groups": [group, *(other["GroupId"] for other in others)]}}

    def remove(self) -> None:
        if group := self.id():
            self._account.find("ec2", "delete_security_group", wait_out=_IN_USE, GroupId=group)

    def _network_id(self) -> str:
        """Return the id of the VPC that the group belongs in."""
        account, pool = self._account, self._pool
        if network := self._network.created_id or pool.network:
            if self._network.created_id or account.describe("vpcs", vpc_id=network):
                return network
            raise CloudError(f"There is no VPC {network} in {account.region}. Correct `network`.")
        if pool.subnets:
            if found := account.describe("subnets", subnet_id=pool.subnets[0]):
                return str(found[0]["VpcId"])
            problem = f"There is no subnet {pool.subnets[0]} in {account.region}"
            raise CloudError(f"{problem}. Correct `subnets`.")
        if network := _default_network(account):
            return network
        raise CloudError(f"The default VPC of {account.region} is gone. Run `connect` again.")


def _default_network(account: AwsAccount) -> str | None:
    """Return the default VPC, unless it has been deleted or cut off from the internet."""
    subnets = account.describe("subnets", default_for_az="true")
    network = subnets[0]["VpcId"] if subnets else None
    return (
        network if network and any(map(_leads_out, _main_route_tables(account, network))) else None
    )


def _main_route_tables(account: AwsAccount, network: str) -> list[Item]:
    tables = account.describe("route_tables", vpc_id=network)
    return [table for table in tables if any(use.get("Main") for use in table["Associations"])]


def _leads_out(table: Item) -> bool:
    return any(
        route.get("GatewayId", "").startswith("igw-") and route.get("State") != "blackhole"
        for route in table["Routes"]
    )
