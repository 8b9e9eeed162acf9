"""Home relies on these names and paths on a direct node. bridge/node.sh has the same."""

from pathlib import Path

from burstlane.model.wire.nodes import Contact

# The node's end of its link to home. Only root can listen on so low a port, so no job can pose as
# the server while the link is down.
HOME_PORT = 750
HOME_URL = f"http://127.0.0.1:{HOME_PORT}"

# Not `burstlane`: on Azure that is the machine's administrator, who may use sudo.
JOB_USER = "burstlane-job"
GATEWAY_USER = "burstlane-gateway"

PROGRAMS = Path("/opt/burstlane")
NODE_SCRIPT = PROGRAMS / "node.sh"
AGENT_SOCKET = Path("/run/burstlane/agent.sock")
HOST_KEY_FILE = Path("/etc/ssh/burstlane/host_key")
# It holds a folder for each attempt on the node.
MEMBERS = Path("/var/lib/burstlane/members")
SCRATCH = Path("/var/tmp")
CACHE = SCRATCH / "burstlane-cache"


def through_the_link(contact: Contact) -> Contact:
    """Return the same token, with the address that home has on a direct node."""
    return Contact(url=HOME_URL, token=contact["token"], address_file=None)
