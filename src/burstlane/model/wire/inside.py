"""A client opens a tunnel to an attempt with one of these requests."""

from typing_extensions import TypedDict

# These name the caller's Unix user, and carry MUNGE's proof of it.
USER_HEADER, CREDENTIAL_HEADER = "burstlane-user", "burstlane-credential"
# The status of a reply that says that the attempt does not run yet.
NOT_RUNNING_YET = 425
MAX_COMMAND_BYTES = 100_000
MAX_TUNNELS_PER_MEMBER = 200


class Terminal(TypedDict):
    """This describes the user's terminal. `kind` is its $TERM."""

    kind: str
    rows: int
    columns: int


class CommandRequest(TypedDict):
    """This asks to run a command, or a shell if `command` is empty."""

    command: list[str]
    terminal: Terminal | None


class PortRequest(TypedDict):
    """This asks for a connection to a port on the attempt's own loopback."""

    port: int


class Conditions(TypedDict):
    """The server adds these to a request. The member refuses it unless they hold of itself.

    The server judges by the config of the moment, and the attempt may have begun under another.
    """

    isolated: bool
    unix_user: str | None


def proof_subject(workload: str) -> dict[str, str | None]:
    """Return what a caller's MUNGE credential vouches for, in the shape of a submission.

    It has no idempotency key, so the credential is good for one use.
    """
    return {"text": f"look inside {workload}", "idempotency_key": None}
