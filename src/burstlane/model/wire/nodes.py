"""The server hands these messages to supervisors, rented nodes and the bridge.

They use only the standard library, because supervisors have to start quickly.
"""

import sys
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

if sys.version_info >= (3, 11):
    from typing import NotRequired
else:  # In a job's own Python, which only ever reads these types' values.
    from typing import Optional

    NotRequired = Optional

StopReason = Literal[
    "cancelled",
    "reclaimed",  # the cloud took the node back
    "lease",  # the node's lease ran out
    "lost",  # the node or the supervisor died
    "preempted",  # something other than burstlane asked it to stop
    "timeout",
    "peer",  # another member of the gang ended badly
    "moved",  # a better place is ready
    "retired",  # a replica that is no longer needed, or whose version is replaced
    "held-back",  # a service on a link that it uses misses its SLO
    "residency",  # the config changed, and it may not stay
    "displaced",  # its capacity or quota is needed by work with a better claim
]

REGISTRY_USER, REGISTRY_PASSWORD = "REGISTRY_USER", "REGISTRY_PASSWORD"


class Contact(TypedDict):
    """A contact says how to call the server."""

    url: str
    token: str
    # On the server's own machine: a file that has its address after a restart on another port.
    address_file: str | None
    # Other servers of the installation, and the certificates (PEM) to trust, if not the system's.
    others: NotRequired[list[str]]
    ca: NotRequired[str]
    # Before a node's tunnel is up: the `host:port` that relays to a server.
    via: NotRequired[str]


# The variable that holds an attempt's `StoreAccess`, as JSON.
STORE_ACCESS = "BURSTLANE_STORE_ACCESS"
# On a direct node: the `host:port` that relays signed requests to buckets, if the node is sealed.
BUCKET_RELAY = "BURSTLANE_BUCKET_RELAY"


class StoreAccess(TypedDict):
    """This says how an attempt asks the server for what lies under `root`, its store's URL."""

    root: str
    scope: str
    contact: Contact
    # It can use `root` itself, and asks only for what was left in other pools' stores.
    direct: bool
    # Why no server can be reached from here, if that is known beforehand.
    refusal: NotRequired[str]


class DatasetSpec(TypedDict):
    """This tells a supervisor where to find a dataset, and which variable gets its path."""

    # It comes from the pool's store, not from `source` itself.
    stored: NotRequired[bool]
    # The engine shows an empty folder where `source` does not exist.
    empty_if_missing: NotRequired[bool]
    variable: str
    name: str
    source: str
    # The last part of its path as the job sees it, whichever copy it is given.
    last_name: NotRequired[str]
    # Where the pool keeps its copy, if it has to be copied there. May be inside `cache`.
    cache: str | None


class InputSpec(TypedDict):
    """This names an earlier stage's outputs. `outputs` has the store key of each sub-folder."""

    name: str
    variable: str
    outputs: dict[str, str]
    not_empty: NotRequired[list[str]]  # those of the keys under which there have to be files


class RemoteInputSpec(TypedDict):
    """This names an input or a dataset that the node fetches from a bucket or a hub."""

    name: str
    variable: str
    is_dataset: bool
    place: dict[str, Any]  # the fields of a `RemotePlace`
    commit: str | None  # on a hub


class SidecarSpec(TypedDict):
    """The supervisor runs this process beside the command."""

    name: str
    run: str
    env: dict[str, str]


class ServingSpec(TypedDict):
    """This tells a replica's supervisor how to check its health and how long to let it drain."""

    health: str | None
    metrics: str
    start_timeout_s: float
    drain_s: float
    # On a direct node, whose firewall keeps other machines from replicas' ports.
    firewalled: NotRequired[bool]


class MeasuringSpec(TypedDict):
    """This says how often a member reports its use, and the resources that use is a share of."""

    every_s: float
    gpus: int
    millicpus: int
    memory: int


class Enclosure(TypedDict):
    """This gives bubblewrap's path, and its options for the supervisor and for the commands."""

    bwrap: str
    outer: list[str]
    inner: list[str]
    own_network: bool


class MemberSpec(TypedDict):
    """This describes one node's part of an attempt.

    It only names secrets. Their values travel in the environment.
    """

    attempt: str
    number: int
    rank: int
    node: str
    contact: Contact
    store: str
    store_env: dict[str, str]
    run_key: str
    # The node's folder for what it builds once. On a cluster, None leaves it to the engine.
    cache: str | None
    # On a cluster, once the gang has met: each rank's node, and what goes before each command.
    nodes: NotRequired[list[str]]
    wrapper: NotRequired[list[str]]
    # This is given on a local pool with `isolation`.
    enclosure: NotRequired[Enclosure]
    code: str | None
    image: str | None
    environment: str | None
    setup: str | None
    requirements: NotRequired[list[str]]
    python: NotRequired[str]
    # Whether its scripts stop at the first command that fails.
    strict: NotRequired[bool]
    # The workload's `paths`, and whether it runs in an image: its own, or its pool's.
    paths: NotRequired[list[str]]
    in_an_image: NotRequired[bool]
    # Where its folder lay on the submitter's machine.
    sent_from: NotRequired[str]
    run: str
    env: dict[str, str]
    secrets: list[str]
    sidecars: list[SidecarSpec]
    datasets: list[DatasetSpec]
    inputs: list[InputSpec]
    remote_inputs: NotRequired[list[RemoteInputSpec]]
    # The fields of the `RemotePlace` to which the task's outputs are also sent.
    destination: NotRequired[dict[str, Any]]
    checkpoints: str
    checkpoint_dir: str | None
    # Whether the workload says that it checkpoints.
    resumes: NotRequired[bool]
    # The part of the task's absolute paths that is its own.
    workspace: NotRequired[str]
    # What to keep of the working folder as outputs. None means all that it makes there.
    kept: NotRequired[list[str] | None]
    # Datasets and shared folders on the node. A link into one stays a link.
    mounts: NotRequired[list[str]]
    # The user is warned after this long without a checkpoint. It is None if the job claims none.
    checkpoint_due_s: float | None
    logs: str
    outputs: str
    grace_s: float
    timeout_s: float | None
    serving: NotRequired[ServingSpec]
    measuring: NotRequired[MeasuringSpec]


class BootSpec(TypedDict):
    """A rented node is told this at boot."""

    node: str
    contact: Contact
    lease_end: float
    drain_s: float
    # With the local engine: the folder with a sub-folder for each attempt on the node.
    attempts_dir: str | None
    # With a cluster: the script that makes the machine one of its nodes.
    join: str
    # A real cloud is sent only this script. The machine fetches the rest when it enrols.
    script: NotRequired[str]


class Opening(TypedDict):
    """Nodes may reach this place. With no ports, every port and protocol is open."""

    # An IPv4 network; on the internet it may be a name, which the node looks up.
    host: str
    ports: tuple[int, int] | None
    protocol: str


class Reach(TypedDict):
    """This lists all that a node may reach at home and, once it is sealed, on the internet."""

    home: list[str]
    at_home: list[Opening]
    internet: list[Opening]
    # The addresses of the names at home, which a cloud's name servers do not know.
    names: dict[str, str]
    # Whether the server calls it by SSH, from an address that may change.
    ssh: NotRequired[bool]


class Tunnel(TypedDict):
    """This configures a node's end of WireGuard."""

    address: str
    network: str
    endpoint: str
    endpoint_key: str
    mtu: int


class FetchOrders(TypedDict):
    """This tells a node which of a team's inputs to fetch before their member starts."""

    cache: str
    team: str
    inputs: list[RemoteInputSpec]
    keys: dict[str, str]


class PullOrders(TypedDict):
    """This names an image, with the user and password for its registry."""

    image: str
    login: tuple[str, str] | None


class DirectOrders(TypedDict):
    """This tells a direct node how to prepare itself."""

    # This key replaces the SSH host key in the node's user data.
    host_key: str
    gpus: int
    # Whether the work that it was rented for has an image, and whether that work is restricted.
    containers: bool
    seal: bool
    # How the URLs of the installation's buckets begin.
    buckets: list[str]
    # It begins on these while its GPUs are checked.
    fetch: NotRequired[FetchOrders]
    pull: NotRequired[PullOrders]


class CloudOrders(TypedDict):
    """A node needs these facts from its provider's descriptor, where each one is explained."""

    notice_reader: str | None
    notice_script: str | None
    notice_s: float
    hides_identity: bool
    private_services: list[tuple[str, int]]


class NfsMount(TypedDict):
    """A joined node mounts `source`, which is `host:/path`, at the folder `at`."""

    source: str
    at: str
    options: list[str]


class Welcome(TypedDict):
    """A machine gets this in exchange for its boot token."""

    boot: BootSpec
    setup: str
    nfs: NotRequired[list[NfsMount]]
    reach: Reach
    tunnel: Tunnel | None
    cloud: CloudOrders
    direct: NotRequired[DirectOrders]


class Neighbour(TypedDict):
    """A node sends to this node of its own team and pool directly, inside their cloud."""

    key: str
    # This is its address in the tunnel's network.
    address: str
    # This is its address and WireGuard's port in the cloud's own network.
    endpoint: str


class Peer(TypedDict):
    """The bridge lets this node's tunnel in until its lease ends."""

    node: str
    team: str
    address: str
    key: str
    lease_end: float


class BridgeOrders(TypedDict):
    """This tells `burstlane bridge` what to let through."""

    network: str
    port: int
    mtu: int
    sources: list[str]
    at_home: list[Opening]
    peers: list[Peer]
    # The servers' addresses, while any machine has yet to enrol and join.
    enrol_at: list[tuple[str, int]]


def pull_orders(image: str, variables: Mapping[str, str]) -> PullOrders:
    """Return how to pull a workload's image, given its variables and secrets."""
    password = variables.get(REGISTRY_PASSWORD)
    login = (variables.get(REGISTRY_USER, ""), password) if password else None
    return PullOrders(image=image.removeprefix("docker://"), login=login)
