"""This module creates the reaper's Lambda function and schedule, which a region's pools share."""

import io
import json
import zipfile
from importlib.resources import files

from burstlane.clouds.aws.connect.account import AwsAccount, tag_list
from burstlane.clouds.aws.names import REAPER
from burstlane.clouds.connector import CONNECTED_TAG, Keys

_PACKAGE = files("burstlane.clouds.aws")
_LOG_GROUP = f"/aws/lambda/{REAPER}"
_TAGS = {CONNECTED_TAG: "shared"}
_TRUST = {
    "Version": "2012-10-17",
    "Statement": [
        {
            "Effect": "Allow",
            "Action": "sts:AssumeRole",
            "Principal": {"Service": "lambda.amazonaws.com"},
        }
    ],
}
# Lambda says these until IAM has told it of a new role.
_NEW_ROLE = ("cannot be assumed", "KMS key is invalid")


class AwsReaper:
    """This is the region's scheduled function that deletes nodes whose lease has ended."""

    description = f"a Lambda function, {REAPER}, with its role: each minute it deletes hung nodes"
    cost = "within Lambda's free tier, else about 0.30 USD a month"
    holds_data = False

    def __init__(self, account: AwsAccount) -> None:
        self._account = account
        # Roles are global. With one for each region, no region's removal breaks another.
        self._role = f"{REAPER}-{account.region}"

    @property
    def rights(self) -> dict[str, list[str]]:
        arn = self._account.arn
        on_role = ("CreateRole", "TagRole", "PutRolePolicy", "PassRole")
        on_function = ("CreateFunction", "TagResource", "AddPermission")
        return {
            arn("iam", f"role/{self._role}"): [f"iam:{action}" for action in on_role],
            arn("lambda", f"function:{REAPER}"): [f"lambda:{action}" for action in on_function],
            arn("events", f"rule/{REAPER}"): ["events:PutRule", "events:PutTargets"],
            arn("logs", f"log-group:{_LOG_GROUP}:*"): ["logs:CreateLogGroup"],
        }

    def exists(self) -> bool:
        """Return whether it is whole. The schedule's target is the last thing that is created."""
        rule = self._account.find("events", "describe_rule", Name=REAPER)
        if rule is None or not rule["State"].startswith("ENABLED"):
            return False
        return bool(self._account.call("events", "list_targets_by_rule", Rule=REAPER)["Targets"])

    def create(self) -> Keys:
        if self.exists():  # Another pool's `connect` has made it, or Terraform has.
            return {}
        account = self._account
        self._create_role()
        taken = "ResourceAlreadyExistsException"
        account.ensure("logs", "create_log_group", done=taken, logGroupName=_LOG_GROUP)
        account.call("logs", "put_retention_policy", logGroupName=_LOG_GROUP, retentionInDays=90)
        account.ensure(
            *("lambda", "create_function"),
            done="ResourceConflictException",
            wait_out=_NEW_ROLE,
            FunctionName=REAPER,
            Role=account.arn("iam", f"role/{self._role}"),
            Runtime="python3.13",
            Handler="reaper.handler",
            Code={"ZipFile": _zipped_source()},
            MemorySize=256,
            Timeout=55,
            Tags=account.tags | _TAGS,
        )
        schedule = {"ScheduleExpression": "rate(1 minute)", "State": "ENABLED"}
        rule = account.call("events", "put_rule", Name=REAPER, **schedule)["RuleArn"]
        # A repeat and a function that is still being created would give the same error code.
        account.find(
            *("lambda", "remove_permission"),
            wait_out=("ResourceConflictException",),
            FunctionName=REAPER,
            StatementId="schedule",
        )
        account.call(
            *("lambda", "add_permission"),
            wait_out=("ResourceConflictException",),
            FunctionName=REAPER,
            StatementId="schedule",
            Action="lambda:InvokeFunction",
            Principal="events.amazonaws.com",
            SourceArn=rule,
        )
        target = {"Id": "reaper", "Arn": account.arn("lambda", f"function:{REAPER}")}
        account.call("events", "put_targets", Rule=REAPER, Targets=[target])
        return {}

    def is_removable(self) -> bool:
        """Return whether `connect` made it, and no other pool in the region relies on it."""
        account = self._account
        ours = account.tags[CONNECTED_TAG]
        for group in account.describe("security_groups", tag_key=CONNECTED_TAG):
            if not group["GroupName"].endswith(ours):
                return False
        live = ("pending", "running", "stopping", "stopped")
        if account.describe(
            "instances", tag_key="burstlane-installation", instance_state_name=live
        ):
            return False
        if function := account.find("lambda", "get_function", FunctionName=REAPER):
            return CONNECTED_TAG in function.get("Tags", {})
        return True

    def remove(self) -> None:
        if not self.is_removable():
            return
        account = self._account
        if account.find("events", "describe_rule", Name=REAPER):
            account.call("events", "remove_targets", Rule=REAPER, Ids=["reaper"])
            account.call("events", "delete_rule", Name=REAPER)
        account.find("lambda", "delete_function", FunctionName=REAPER)
        account.find("logs", "delete_log_group", logGroupName=_LOG_GROUP)
        account.find("iam", "delete_role_policy", RoleName=self._role, PolicyName="reap")
        account.find("iam", "delete_role", RoleName=self._role)

    def _create_role(self) -> None:
        """Create the role that the function runs as, with its policy."""
        self._account.ensure(
            *("iam", "create_role"),
            done="EntityAlreadyExists",
            RoleName=self._role,
            AssumeRolePolicyDocument=json.dumps(_TRUST),
            Tags=tag_list(self._account.tags | _TAGS),
        )
        self._account.call(
            *("iam", "put_role_policy"),
            wait_out=("NoSuchEntity",),
            RoleName=self._role,
            PolicyName="reap",
            PolicyDocument=_PACKAGE.joinpath("files/reaper-policy.json").read_text(),
        )


def _zipped_source() -> bytes:
    packed = io.BytesIO()
    entry = zipfile.ZipInfo("reaper.py")
    entry.external_attr = 0o644 << 16  # Lambda's user has to be able to read it.
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(entry, _PACKAGE.joinpath("reaper.py").read_bytes())
    return packed.getvalue()
