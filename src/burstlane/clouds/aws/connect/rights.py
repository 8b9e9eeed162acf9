"""This module asks IAM whether the credentials may do something, before anything is created."""

from collections.abc import Iterator, Mapping, Sequence

from burstlane.clouds.aws.connect.account import ASK_FOR_RIGHTS, AwsAccount
from burstlane.clouds.cloud import CloudError, Finding

# Actions by the resource on which they are needed.
Rights = Mapping[str, Sequence[str]]

_TO_RENT = """RunInstances TerminateInstances CreateTags DescribeInstances DescribeImages
    DescribeInstanceTypeOfferings DescribeVolumes DescribeNetworkInterfaces DescribeSecurityGroups
    AuthorizeSecurityGroupIngress RevokeSecurityGroupIngress GetConsoleOutput"""
SERVER_RIGHTS: Rights = {"*": [f"ec2:{action}" for action in _TO_RENT.split()]}


def check_rights(account: AwsAccount, to_create: Sequence[Rights]) -> Iterator[Finding]:
    """Yield findings on whether the caller may create these parts, and rent machines."""
    if account.caller.endswith(":root"):
        return
    try:
        principal = _principal(account)
        cannot_create = sorted({*_denied(account, principal, to_create)})
        cannot_rent = sorted({*_denied(account, principal, [SERVER_RIGHTS])})
    except CloudError:
        detail = "IAM does not say which rights the credentials have."
        yield Finding("rights", "warning", detail, "If one is missing, a later step names it.")
        return
    if cannot_create:
        detail = f"{account.caller} may not {', '.join(cannot_create)}."
        yield Finding("rights", "failure", detail, ASK_FOR_RIGHTS)
    if cannot_rent:
        # A policy may grant these for certain resources only, which a dry run shows later.
        detail = f"{account.caller} does not seem to be allowed {', '.join(cannot_rent)}."
        yield Finding("rights", "warning", detail, ASK_FOR_RIGHTS)


def _principal(account: AwsAccount) -> str:
    """Return the user or role to ask about. A session's ARN leaves out its role's path."""
    kind, _, rest = account.caller.split(":", 5)[5].partition("/")
    if kind != "assumed-role":
        return account.caller
    return str(account.call("iam", "get_role", RoleName=rest.partition("/")[0])["Role"]["Arn"])


def _denied(account: AwsAccount, principal: str, wanted: Sequence[Rights]) -> Iterator[str]:
    """Yield the wanted actions that IAM's simulator says the principal may not take."""
    region = {"ContextKeyName": "aws:RequestedRegion", "ContextKeyValues": [account.region]}
    for resource, actions in (pair for rights in wanted for pair in rights.items()):
        answer = account.call(
            *("iam", "simulate_principal_policy"),
            PolicySourceArn=principal,
            ActionNames=list(actions),
            ResourceArns=[resource],
            ContextEntries=[region | {"ContextKeyType": "string"}],
        )
        for result in answer["EvaluationResults"]:
            # The simulator can't judge conditions on a real call, nor an organisation's.
            organisation = result.get("OrganizationsDecisionDetail", {})
            is_sure = organisation.get("AllowedByOrganizations", True)
            is_sure &= not result.get("MissingContextValues")
            if result["EvalDecision"] != "allowed" and is_sure:
                yield result["EvalActionName"]
