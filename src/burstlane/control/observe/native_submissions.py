"""This module turns a cluster's own job, with the hints in its mark, into a submission."""

import hashlib
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from burstlane.model.config.config import Config, require_known
from burstlane.model.errors import InputError, near_miss
from burstlane.model.events import Submission
from burstlane.model.native import NativeOrigin
from burstlane.model.survey import NativeJob
from burstlane.model.workload.spec import WorkloadSpec, plain_name
from burstlane.model.yaml.documents import KeyProblem

# A job's mark may give these workload keys. The rest come from the job itself.
MARK_KEYS = (
    "team",
    "type",
    "stage",
    "latency",
    "tier",
    "datasets",
    "paths",
    "checkpoint",
    "duration",
    "deadline",
    "market",
    "priority",
)
UNASSIGNED = "unassigned"
# With one of these, its owner accepts that the job may be stopped and started again.
_RISKS = ("duration", "checkpoint", "market")


def as_submission(
    pool: str, jobs: Sequence[NativeJob], config: Config, identity: str
) -> Submission:
    """Return one job, or like tasks of an array, as a submission.

    Raises InputError if the engine has refused it or its mark is not valid.
    """
    native = jobs[0]
    if native.refusal:
        raise InputError(native.refusal)
    given, terms = _hints(native), native.terms
    own: dict[str, Any] = {
        "run": f"# job {native.group or native.id}",
        "nodes": native.nodes,
        "gpus": str(native.gpus),
        "cpus": max(native.millicpus, 1) / 1000,
        "memory": f"{native.memory}B",
        "shards": len(jobs),
    }
    origin = None
    if terms:
        if not terms.restartable:
            given = {key: value for key, value in given.items() if key not in _RISKS}
        takes_risk = "duration" in given or given.get("checkpoint", "none") != "none"
        if not given.keys() & {"checkpoint", "market"}:
            own["market"] = "on-demand"
        if terms.tier:  # The operator has said what binds it, so no default tier does.
            own["datasets"] = []
        ids = tuple(job.id for job in jobs)
        origin = NativeOrigin(terms, ids, native.time_limit_s, not takes_risk, request_of(native))
    elif native.time_limit_s:
        own["duration"] = f"{native.time_limit_s:.0f}s"
    team = team_of(native, config)
    return Submission(
        identity,
        plain_name(native.name),
        team,
        _validated(own | given | {"team": None}, team, config),
        native.submitted_at,
        inherited_tiers=(terms.tier,) if terms and terms.tier else (),
        user=native.user,
        adopted=(pool, native.group if native.group and len(jobs) > 1 else native.id),
        native=origin,
        total_gpus=native.total_gpus,
    )


def request_of(job: NativeJob) -> str:
    """Return a digest of all that a job's workload was made from, bar its name and its age."""
    size = (job.nodes, job.gpus, job.millicpus, job.memory, job.time_limit_s)
    return digest(repr((job.terms, job.team, job.keys, size)))


def team_of(job: NativeJob, config: Config) -> str:
    """Return a job's team.

    Its account or namespace outranks its mark, so that nobody can charge another team.
    """
    teams = config.team_names
    if job.team is not None and job.team in teams:
        return job.team
    if not job.refusal and job.state == "held" and (named := (job.keys or {}).get("team")):
        return named
    if len(teams) == 1 and job.keys is not None and not job.refusal:
        return next(iter(teams))
    return team_named(job.team, config)


def team_named(name: str | None, config: Config) -> str:
    """Return who is charged for an account or a namespace. One of no team is charged itself."""
    return (name or UNASSIGNED) if config.teams else next(iter(config.team_names))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _hints(job: NativeJob) -> dict[str, Any]:
    given: dict[str, Any] = dict(job.keys or {})
    for key in sorted(given.keys() - set(MARK_KEYS)):
        raise InputError(f"{key[:60]!r} is not a key for a mark. {near_miss(key, MARK_KEYS)}")
    for key in given.keys() & {"datasets", "paths"}:
        given[key] = [part for part in given[key].strip("[]").split(",") if part]
    return given


def _validated(keys: dict[str, Any], team: str, config: Config) -> WorkloadSpec:
    try:
        spec = WorkloadSpec.model_validate(keys)
        require_known(("team",), "team", team, config.team_names)
        require_known(("datasets",), "dataset", spec.datasets, config.datasets)
        require_known(("tier",), "tier", spec.tier, config.tier_names)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{'.'.join(map(str, first['loc'][:1]))}: {problem}") from None
    except KeyProblem as problem:
        raise InputError(str(problem)) from None
    return spec
