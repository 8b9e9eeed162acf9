"""This is the AWS stand-in as `connect` meets it: a whole account, with IAM's rights and delays."""

import fnmatch
from contextlib import contextmanager
from unittest import mock

from tests.support import aws as front
from tests.support.aws import ACCOUNT, LONDON, Refusal

_SPOT_ROLE = "AWSServiceRoleForEC2Spot"
_SERVICES = ("s3", "iam", "lambda", "events", "logs")


class AwsAccount(front.Aws):
    """This account also has buckets, roles and functions, and can forbid IAM actions."""

    def reset(self):
        super().reset()
        self.forbidden = set()  # patterns of IAM actions
        self.role_delay = 0  # how many times Lambda refuses a role that is new

    def start_afresh(self):
        """Become a new account, whose default VPC leads to the internet as a real one's does."""
        from moto.backends import get_backend

        self.reset()
        for service in _SERVICES:
            get_backend(service).reset()
        ec2 = self.backend()
        for groups in ec2.groups.values():
            for name in [name for name, group in groups.items() if group.name != "default"]:
                del groups[name]
        if not any(gateway.vpc is ec2.default_vpc for gateway in ec2.internet_gateways.values()):
            gateway = ec2.create_internet_gateway()
            ec2.attach_internet_gateway(gateway.id, ec2.default_vpc.id)
            self._gateway = gateway.id
        if not self._way_out():
            ec2.create_route(self._main_table().id, "0.0.0.0/0", gateway_id=self._gateway)

    def cut_off_default_network(self):
        self.backend().delete_route(self._main_table().id, "0.0.0.0/0")

    def created(self, region=LONDON):
        """Return all that the account holds with burstlane's name or tag."""
        ec2, wanted = (
            self.client("ec2", region),
            [{"Name": "tag-key", "Values": ["burstlane-connected"]}],
        )
        found = {
            "bucket": [bucket["Name"] for bucket in self.client("s3").list_buckets()["Buckets"]],
            "role": [role["RoleName"] for role in self.client("iam").list_roles()["Roles"]],
            "function": self.client("lambda", region).list_functions()["Functions"],
            "rule": self.client("events", region).list_rules()["Rules"],
            "log-group": self.client("logs", region).describe_log_groups()["logGroups"],
            "group": ec2.describe_security_groups(Filters=wanted)["SecurityGroups"],
            "network": ec2.describe_vpcs(Filters=wanted)["Vpcs"],
            "subnet": ec2.describe_subnets(Filters=wanted)["Subnets"],
            "gateway": ec2.describe_internet_gateways(Filters=wanted)["InternetGateways"],
        }
        found["role"] = [name for name in found["role"] if name.startswith("burstlane")]
        return {kind: len(things) for kind, things in found.items() if things}

    def __call__(self, environ, start_response):
        # The server asks for a bucket's region without signing.
        unsigned = f"AWS4-HMAC-SHA256 Credential=nobody/20270101/{LONDON}/s3/aws4_request"
        environ.setdefault("HTTP_AUTHORIZATION", unsigned)
        return super().__call__(environ, start_response)

    def _answer(self, call, forward):
        if self._is_forbidden(f"{call.service}:{call.action}"):
            raise Refusal("UnauthorizedOperation" if call.service == "ec2" else "AccessDenied", 403)
        if call.action == "GetProducts":
            return '{"PriceList": []}'
        if call.action == "CreateServiceLinkedRole":  # moto gives it another name than AWS does.
            from moto.iam.models import iam_backends

            iam = iam_backends[ACCOUNT]["aws"]
            iam.create_role(_SPOT_ROLE, "{}", "/aws-service-role/", None, "", [], "3600")
            return f"<{call.action}Response><{call.action}Result/></{call.action}Response>"
        if call.action == "SimulatePrincipalPolicy":
            return self._simulate(call)
        is_new_function = call.service == "lambda" and '"Runtime"' in "".join(call.parameters)
        if is_new_function and self.role_delay:
            from werkzeug.wrappers import Response

            self.role_delay -= 1
            said = '{"message": "The role defined for the function cannot be assumed by Lambda."}'
            return Response(said, 400, {"x-amzn-ErrorType": "InvalidParameterValueException"})
        return super()._answer(call, forward)

    def _simulate(self, call):
        assert call.parameters["PolicySourceArn"].split(":")[4] == ACCOUNT
        actions = [value for key, value in call.parameters.items() if key.startswith("ActionNames")]
        results = "".join(
            f"<member><EvalActionName>{action}</EvalActionName><EvalDecision>"
            f"{'implicitDeny' if self._is_forbidden(action) else 'allowed'}</EvalDecision></member>"
            for action in actions
        )
        result = f"<{call.action}Result><EvaluationResults>{results}</EvaluationResults>"
        return f"<{call.action}Response>{result}</{call.action}Result></{call.action}Response>"

    def _is_forbidden(self, action):
        return any(fnmatch.fnmatchcase(action, pattern) for pattern in self.forbidden)

    def _main_table(self):
        ec2 = self.backend()
        return next(
            table for table in ec2.route_tables.values() if table.vpc_id == ec2.default_vpc.id
        )

    def _way_out(self):
        return any(route.gateway for route in self._main_table().routes)


@contextmanager
def harness(folder):
    with mock.patch.object(front, "Aws", AwsAccount), front.harness(folder) as account:
        try:
            yield account
        finally:  # moto's state belongs to the process, and other tests expect it as moto made it.
            account.start_afresh()
            account.cut_off_default_network()
