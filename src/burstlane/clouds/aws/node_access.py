"""This module implements how the server gets at EC2 instances: their addresses, port 22 and the
serial log.
"""

from collections.abc import Collection, Sequence

from burstlane.clouds.access import Addresses
from burstlane.clouds.aws.access import Access, AwsError
from burstlane.clouds.aws.region import Item
from burstlane.clouds.cloud import CloudError
from burstlane.clouds.ssh_rules import SSH_PORT, networks_of
from burstlane.model.providers.aws import AwsPool

NO_INSTANCE = "InvalidInstanceID.NotFound"
_SSH = ("tcp", SSH_PORT, SSH_PORT)


class AwsNodeAccess:
    """The pool's rules lie in its first security group. Their description says whose they are."""

    def __init__(self, access: Access, name: str, pool: AwsPool, installation: str) -> None:
        self._access, self._name, self._pool = access, name, pool
        self._description = f"burstlane {installation} {name}"

    def addresses(self, machine: str) -> Addresses | None:
        try:
            reply = self._access.call("ec2", "describe_instances", InstanceIds=[machine])
        except AwsError as error:
            if error.code != NO_INSTANCE:
                raise
            return None
        for reservation in reply["Reservations"]:
            for instance in reservation["Instances"]:
                is_up = instance["State"]["Name"] in ("pending", "running")
                if is_up and (private := instance.get("PrivateIpAddress")):
                    return Addresses(instance.get("PublicIpAddress") or None, private)
        return None

    def admit(self, sources: Sequence[str]) -> None:
        wanted, group = set(networks_of(sources)), self._group()
        described = {
            source["CidrIp"]: source.get("Description")
            for rule in group["IpPermissions"]
            if (rule["IpProtocol"], rule.get("FromPort"), rule.get("ToPort")) == _SSH
            for source in rule["IpRanges"]
        }
        ours = {network for network, words in described.items() if words == self._description}
        # A group holds a network only once, so one that another pool admits is left to that pool.
        if added := wanted - described.keys():
            self._change_rule("authorize", group, added, unless="InvalidPermission.Duplicate")
        if removed := ours - wanted:
            self._change_rule("revoke", group, removed, unless="InvalidPermission.NotFound")

    def console(self, machine: str) -> str:
        # Only Nitro types can give the latest output. The others have what was last buffered.
        for is_latest in (True, False):
            try:
                reply = self._access.call(
                    "ec2", "get_console_output", InstanceId=machine, Latest=is_latest
                )
            except AwsError as error:
                if error.code == NO_INSTANCE:
                    break
                if error.code not in ("UnsupportedOperation", "IncorrectInstanceState"):
                    raise
            else:
                if output := reply.get("Output"):
                    return str(output)
        return ""

    def _group(self) -> Item:
        if not self._pool.aws.security_groups:
            # The network's default group holds other people's machines too.
            raise CloudError(
                f"Pool {self._name} has no security group in which to open port 22. "
                "Run `burstlane connect aws`, or set `aws.security_groups`."
            )
        first = self._pool.aws.security_groups[:1]
        reply = self._access.call("ec2", "describe_security_groups", GroupIds=first)
        group: Item = reply["SecurityGroups"][0]
        return group

    def _change_rule(self, verb: str, group: Item, networks: Collection[str], unless: str) -> None:
        """Change one network at a time, as AWS refuses a whole call for one that is already so."""
        for network in sorted(networks):
            rule: Item = dict(zip(("IpProtocol", "FromPort", "ToPort"), _SSH, strict=True))
            rule["IpRanges"] = [{"CidrIp": network, "Description": self._description}]
            try:
                self._access.call(
                    *("ec2", f"{verb}_security_group_ingress"),
                    GroupId=group["GroupId"],
                    IpPermissions=[rule],
                )
            except AwsError as error:
                if error.code != unless:
                    raise
