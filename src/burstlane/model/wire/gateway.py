"""A gateway and the server exchange these messages.

A gateway posts a `GatewayReport` to `SYNC_PATH` about once a second, and gets a `GatewayReply`. The
table in it is all that the gateway needs, so it serves on from its last copy while the server is
away.
"""

import hashlib
from typing import Literal, NotRequired, TypedDict

SYNC_PATH = "/gateways/sync"  # under /v1

# Gateways route by model under this first segment of a path, so no service can have it as a name.
SHARED_PATH = "v1"

DEFAULT_CONCURRENCY = 16
DEFAULT_MAX_QUEUE = 1_000
DEFAULT_MAX_WAIT_S = 60.0
DEFAULT_HOLD_S = 1_200.0
DEFAULT_TIMEOUT_S = 600.0
DEFAULT_MAX_BODY_BYTES = 100_000_000

# Upper bounds, a fifth apart, from 1 ms to over an hour. Counts add up across gateways and
# reports, which percentiles do not.
LATENCY_BOUNDS_S = tuple(0.001 * 1.2**step for step in range(85))


class Destination(TypedDict):
    """This is all that it takes to open an SSH connection to a direct node."""

    address: str
    user: str
    key: str
    # The node has to show one of these.
    host_keys: list[str]
    proxy_command: str | None


class LinkPodAddress(TypedDict):
    """This says where to find the link pod of a managed cluster's node. It holds no credentials."""

    kubeconfig: str | None
    context: str | None
    namespace: str
    node: str


class Replica(TypedDict):
    """A gateway may send a service's requests to this replica."""

    id: str
    url: str  # http(s)://host:port, perhaps with a path
    pool: str
    home: bool
    # `starting` gets requests once it passes the gateway's own health check. So does any replica
    # that burstlane does not run. `draining` gets no new one.
    state: Literal["starting", "ready", "draining"]
    # When its node starts to drain unless the lease is renewed, in seconds since the epoch.
    until: NotRequired[float | None]
    # A URL for the gateway to read, for a replica with no supervisor to do so.
    metrics: NotRequired[str | None]
    # For one on a direct node, whose `url` is then on that node's loopback. A server that has just
    # started may not know the way there yet, and the gateway keeps the last one.
    node: NotRequired[str]
    ssh: NotRequired[Destination | None]
    # For one in a managed cluster, in place of `ssh`. Its `url` is then inside that cluster.
    link_pod: NotRequired[LinkPodAddress]
    # For one in any cluster, whose `url` is then its gate's. The key is added as a table is sent.
    gated: NotRequired[bool]
    gate_key: NotRequired[str]


class Route(TypedDict):
    """A route describes one service, at `/NAME/`. Keys that are left out have the
    defaults above.
    """

    id: str
    name: str
    team: str
    public: bool
    replicas: list[Replica]  # only those inside the service's tier
    health: NotRequired[str | None]  # a path; without one, an open port is health
    # Why this gateway may not see the service's requests. It then answers 451.
    refused: NotRequired[str | None]
    concurrency: NotRequired[int]  # the most requests that one replica is sent at once
    fill: NotRequired[int]  # how many a home replica takes before overflow gets any
    max_queue: NotRequired[int]
    max_wait_s: NotRequired[float]  # in the queue, while replicas are there but busy
    hold_s: NotRequired[float]  # in the queue, while there is no replica
    timeout_s: NotRequired[float]  # of silence from a replica
    max_body_bytes: NotRequired[int]
    models: NotRequired[list[str]]  # the names by which the shared endpoint finds it
    created: NotRequired[float]  # when its newest version was submitted


class CallingKey(TypedDict):
    """A calling key can call these services of one team, and do nothing else."""

    name: str  # with its id, as the books show it
    team: str
    services: list[str]  # in lower case
    per_minute: float | None


class GatewayCaller(TypedDict):
    """This says which services a token may call, and until when."""

    teams: list[str] | None  # None: every team's services
    expires: float | None
    # A calling key has no `teams`, so a gateway that does not know of keys refuses it.
    key: NotRequired[CallingKey]


class RouteTable(TypedDict):
    """The table lists every service and every token that a gateway has to know."""

    version: str  # changes whenever anything else here does
    routes: list[Route]
    callers: dict[str, GatewayCaller]  # by `token_digest`


class EngineReading(TypedDict):
    """A model server and its GPUs report this load. None means unknown, never zero."""

    waiting: float | None
    running: float | None
    p95_s: float | None  # since the reading before
    gpu_util: float | None  # 0 to 1


class ReplicaLoad(TypedDict):
    """This is what a gateway has seen of one replica."""

    in_flight: int
    healthy: bool
    # The gateway has seen that it is draining, and has no request left on it.
    drained: bool
    # Since the last report. A failure is a 5xx or a broken connection.
    answered: int
    failed: int
    engine: NotRequired[EngineReading]


class Load(TypedDict):
    """This is the load on one service since the gateway's last report."""

    arrived: int  # those turned away with 429 included
    turned_away: int
    finished: int
    busy_s: float  # the time that the finished ones spent on replicas
    in_flight_s: float  # requests on replicas, summed over time
    # Pairs of an index into LATENCY_BOUNDS_S and a count. The wait in the queue is included. A
    # stream of events is timed to its first byte, any other reply to its last.
    latencies: list[list[int]]
    queue: int  # now
    replicas: dict[str, ReplicaLoad]


class UsageLine(TypedDict):
    """One replica has served this many requests and tokens."""

    service: str  # its id
    replica: str
    pool: str
    home: bool
    requests: int  # answered in full with a status under 400
    prompt_tokens: int
    completion_tokens: int
    key: NotRequired[str]  # the name of the calling key that the requests came with
    busy_s: NotRequired[float]  # the time that they spent on the replica


class Usage(TypedDict):
    """This batch of usage is resent until a report with it is answered. Book each `key` once."""

    key: str
    at: float
    lines: list[UsageLine]


class GatewayReport(TypedDict):
    """A gateway tells the server where it runs, the load on each service, and the usage to book."""

    gateway: str  # new with each process
    url: str
    # Where it runs. `embedded` is beside the server. With none of the three, nothing is known.
    country: str | None
    pool: str | None
    embedded: bool
    table: str | None  # the version in use
    seconds: float  # what `loads` covers
    loads: dict[str, Load]  # by service id
    usage: list[Usage]
    leaving: bool  # its last report


class GatewayReply(TypedDict):
    """The server answers a report with the newest table and the other gateways' load."""

    table: RouteTable | None  # None if the version in use is the newest
    # Requests that the other gateways have on each replica, and how many gateways there are.
    elsewhere: NotRequired[dict[str, int]]
    gateways: NotRequired[int]


def token_digest(token: str | bytes) -> str:
    """Return the digest by which a token is known. It is random, so a plain hash is enough."""
    return hashlib.sha256(token.encode() if isinstance(token, str) else token).hexdigest()
