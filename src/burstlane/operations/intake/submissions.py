"""This module turns a workload file into submissions. A file is taken whole or not at all."""

import graphlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from burstlane.formats.sbatch.options import DIRECTIVE, NATIVE_WAY, is_batch_script
from burstlane.formats.sbatch.script import read_batch_script
from burstlane.model.config.config import Config, require_known
from burstlane.model.errors import InputError, NotFoundError
from burstlane.model.events import Submission
from burstlane.model.fleet import Fleet
from burstlane.model.limits import MAX_TASKS, MAX_WORKLOADS_PER_FILE
from burstlane.model.workload.continuation import GitState, Origin
from burstlane.model.workload.spec import WorkloadSpec, plain_name, variable_suffix
from burstlane.model.yaml.documents import KeyProblem, validate
from burstlane.model.yaml.file_text import decode
from burstlane.model.yaml.overrides import with_overrides
from burstlane.model.yaml.tree import Tree, read_trees
from burstlane.operations.intake.code_binding import CodeBinding
from burstlane.operations.intake.remote_data import RemoteData, RemoteResolver
from burstlane.operations.intake.replicas import check_long_running
from burstlane.operations.intake.retries import Inheritance, Inheritor, Retry
from burstlane.policy.eligibility.permissions import datasets_under
from burstlane.policy.eligibility.residency import tiers_of
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.scheduler.admission import NeverRunsError, admit
from burstlane.policy.state.records import Workload


@dataclass(frozen=True)
class Stage:
    """A stage is one document of the file."""

    name: str
    spec: WorkloadSpec
    tree: Tree
    warnings: tuple[str, ...] = ()
    strict_shell: bool = True
    overrides: dict[str, Any] | None = None


class Code(NamedTuple):
    """This is the folder that was sent with a file: its digest, what binds it, and its origin."""

    digest: str | None
    binding: CodeBinding = CodeBinding()
    origin: Origin | None = None
    git: GitState | None = None


def read_stages(
    content: bytes | str,
    filename: str,
    config: Config | None,
    own_team: str | None = None,
    overrides: dict[str, Any] | None = None,
) -> list[Stage]:
    """Return a file's stages, each after those that it waits for. Raises InputError.

    With no config, names of teams, datasets and tiers are left unchecked.
    """
    text, warnings = decode(content, filename), tuple[str, ...]()
    if is_batch := is_batch_script(text, filename):
        tree, warnings = read_batch_script(text, filename, config)
        trees = [tree]
    else:
        trees = read_trees(text, filename)
    if not trees:
        raise InputError(f"{filename}:1: the file is empty. It needs at least `run: COMMAND`.")
    if len(trees) > MAX_WORKLOADS_PER_FILE:
        problem = f"a file holds at most {MAX_WORKLOADS_PER_FILE} workloads. Split it."
        raise InputError(trees[MAX_WORKLOADS_PER_FILE].error((), problem))
    stages: dict[str, Stage] = {}
    currency = config.currency if config else None
    for tree in with_overrides(trees, overrides):
        spec = validate(WorkloadSpec, tree, currency)
        if is_batch and overrides and any(map(DIRECTIVE.match, text.splitlines())):
            _require_same_size(validate(WorkloadSpec, trees[0], currency), spec, filename)
        if own_team and spec.team is None:
            spec = spec.model_copy(update={"team": own_team})
        name = spec.name or plain_name(Path(filename).stem)
        stage = Stage(name, spec, tree, warnings, strict_shell=not is_batch)
        stage = replace(stage, overrides=overrides or None)
        if stages.setdefault(stage.name, stage) is not stage:
            raise InputError(tree.error(("name",), f"two are named {stage.name!r}. Rename one."))
        if sum(known.spec.task_count for known in stages.values()) > MAX_TASKS:
            raise InputError(tree.error((), f"a file makes at most {MAX_TASKS:,} tasks. Split it."))
        try:
            _check_names(spec, config)
        except KeyProblem as problem:
            raise InputError(tree.error(problem.path, str(problem))) from None
    for stage in stages.values():
        source = stage.spec.resume_from
        if source in stages and source not in (stage.name, *stage.spec.after):
            advice = f"{source} is in this file, and has to succeed first. Add it to `after`."
            raise InputError(stage.tree.error(("resume_from",), advice))
    graph = {
        name: [earlier for earlier in stage.spec.after if earlier in stages]
        for name, stage in stages.items()
    }
    try:
        return [stages[name] for name in graphlib.TopologicalSorter(graph).static_order()]
    except graphlib.CycleError as error:
        cycle = error.args[1]
        problem_text = f"this makes a cycle: {' -> '.join(cycle)}. Remove one of its steps."
        raise InputError(stages[cycle[0]].tree.error(("after",), problem_text)) from None


def _require_same_size(own: WorkloadSpec, overridden: WorkloadSpec, filename: str) -> None:
    """Refuse options that resize a batch script, whose tasks and variables follow its own lines."""
    sizes = [(spec.nodes, {gpus.number for gpus in spec.gpus}) for spec in (own, overridden)]
    if sizes[0] != sizes[1]:
        raise InputError(
            f"An option can't change how many nodes or GPUs {filename} has. "
            f"Change its #SBATCH lines. {NATIVE_WAY}"
        )


def with_resume_from(stages: list[Stage], source: str) -> list[Stage]:
    """Set `resume_from` as the option of that name does, for a file with one job."""
    [stage, *others] = stages
    if others or stage.spec.kind != "job":
        raise InputError("--resume-from goes with one job. Set `resume_from` in the file instead.")
    return [replace(stage, spec=_resuming(stage.spec, source))]


def stage_to_retry(retry: Retry, content: str, filename: str, config: Config) -> Stage:
    """Return the job's document as its file has it now or, failing that, as it was accepted."""
    earlier = retry.earlier.job
    stages = (
        read_stages(content, filename, config, earlier.team, earlier.overrides) if content else []
    )
    stage = next((stage for stage in stages if stage.name == earlier.name), None)
    if stage is None or stage.spec.kind != "job":
        spec = earlier.spec.model_copy(update={"team": earlier.team})
        gone = f"{filename} has no job of this name any more, so it runs with its old keys."
        notes = [gone] if stages else []
        if earlier.code and not retry.resent and spec.kind == "job":  # A rollback wants that code.
            notes.append("Its folder is not at hand, so it runs the code that was sent before.")
        tree = Tree(earlier.name, {}, {(): 1})
        stage = Stage(
            earlier.name, spec, tree, tuple(notes), earlier.strict_shell, earlier.overrides
        )
        try:
            _check_names(spec, config)
        except KeyProblem as problem:
            raise InputError(stage.tree.error(problem.path, str(problem))) from None
        return stage
    spec = stage.spec
    if earlier.spec.resume_from and not spec.resume_from:  # It was given as an option.
        spec = _resuming(spec, earlier.spec.resume_from)
    before = dict(earlier.spec) | {"team": earlier.team}
    if changed := [key for key, value in spec if value != before[key]]:
        note = f"It runs with what has changed in {filename}: {', '.join(changed)}."
        stage = replace(stage, warnings=(*stage.warnings, note))
    return replace(stage, spec=spec)


def _resuming(spec: WorkloadSpec, source: str) -> WorkloadSpec:
    checkpoint = "auto" if spec.checkpoint == "none" else spec.checkpoint
    return spec.model_copy(update={"resume_from": source, "checkpoint": checkpoint})


def make_jobs(
    stages: list[Stage],
    fleet: Fleet,
    code: Code,
    now: float,
    new_id: Callable[[], str],
    find_earlier: Callable[[str, str], Workload],
    user: str | None = None,
    environments: Mapping[str, str] | None = None,
    actor: str | None = None,
    trusted: bool = True,
    probe: str | None = None,
    inheritor: Inheritor | None = None,
    resolver: RemoteResolver | None = None,
) -> list[Submission]:
    """Return a submission for each stage, with the tiers and datasets that it inherits.

    `find_earlier(name, team)` looks up a stage that was submitted before this file. Raises
    InputError if any stage could never run.
    """
    config, jobs = fleet.config, dict[str, Submission]()
    soonest_end: dict[str, float] = {}  # by id

    def earlier_job(stage: Stage, name: str, team: str) -> Submission:
        if name in jobs:
            return jobs[name]
        found = _submitted_before(stage, name, team, find_earlier)
        if found.ended_at is None:
            soonest_end[found.job.id] = (found.ready_at or now) + (found.job.spec.duration or 0)
        return found.job

    for stage in stages:
        team = stage.spec.team or next(iter(config.team_names))
        earlier = [earlier_job(stage, name, team) for name in dict.fromkeys(stage.spec.after)]
        tiers, datasets = _inherited_by(stage, config, earlier, code.binding)
        inheritance = _inheritance(inheritor, stage, team, jobs)
        job_id = new_id()
        remote = _remote_data(resolver, stage, team, job_id)
        job = Submission(
            id=job_id,
            name=stage.name,
            team=team,
            spec=stage.spec,
            submitted_at=now,
            code=code.digest,
            after=tuple(before.id for before in earlier),
            inherited_tiers=tuple(sorted(tiers | inheritance.tiers | remote.tiers)),
            inherited_datasets=tuple(sorted(datasets | inheritance.datasets | remote.datasets)),
            user=user,
            environment=(environments or {}).get(stage.spec.environment or ""),
            actor=actor,
            trusted=trusted,
            probe=probe,
            continues=inheritance.continuation,
            origin=code.origin,
            strict_shell=stage.strict_shell,
            inputs=remote.inputs,
            destination=remote.destination,
            overrides=stage.overrides,
            git=code.git,
        )
        ready_at = max(
            (soonest_end[before.id] for before in earlier if before.id in soonest_end), default=now
        )
        soonest_end[job.id] = ready_at + (stage.spec.duration or 0)
        notes = (*code.binding.notes, *remote.warnings)
        try:
            warnings = (*notes, *admit(fleet, job, max(ready_at - now, 0)))
        except NeverRunsError as error:
            raise NeverRunsError("\n".join([str(error), *notes])) from None
        warnings += _check_kind(fleet, stage, job, earlier)
        jobs[stage.name] = replace(
            job, warnings=(*stage.warnings, *inheritance.warnings, *warnings)
        )
    return list(jobs.values())


def _inherited_by(
    stage: Stage, config: Config, earlier: list[Submission], binding: CodeBinding
) -> tuple[set[str], set[str]]:
    """Return the tiers and datasets that a stage takes from its code, inputs and `paths`."""
    tiers, datasets = set(binding.tiers), set(binding.datasets)
    for before in earlier:
        tiers.update(tiers_of(config, scheduling_class_of(before)))
        datasets.update(before.spec.datasets or (), before.inherited_datasets)
    # It can read the datasets under its paths as well as any that it names.
    datasets.update(datasets_under(config, stage.spec.paths))
    return tiers, datasets


def _inheritance(
    inheritor: Inheritor | None, stage: Stage, team: str, same_file: Mapping[str, Submission]
) -> Inheritance:
    try:
        return inheritor.inheritance(stage.spec, team, same_file) if inheritor else Inheritance()
    except KeyProblem as problem:
        raise InputError(stage.tree.error(problem.path, str(problem))) from None


def _remote_data(
    resolver: RemoteResolver | None, stage: Stage, team: str, job_id: str
) -> RemoteData:
    folder = f"{stage.name}/{job_id}"
    try:
        return resolver.resolve(stage.spec, team, folder) if resolver else RemoteData()
    except KeyProblem as problem:
        raise InputError(stage.tree.error(problem.path, str(problem))) from None


def _check_kind(
    fleet: Fleet, stage: Stage, job: Submission, earlier: list[Submission]
) -> tuple[str, ...]:
    """Refuse a stage that waits for a service or a worker, and check one that is either."""
    try:
        if endless := [before for before in earlier if before.spec.kind != "job"]:
            problem = f"{endless[0].name} is a {endless[0].spec.kind}, which never succeeds."
            raise KeyProblem(("after",), f"{problem} Remove it.")
        return () if job.spec.kind == "job" else check_long_running(fleet, job)
    except KeyProblem as problem:
        raise InputError(stage.tree.error(problem.path, str(problem))) from None


def _check_names(spec: WorkloadSpec, config: Config | None) -> None:
    """Raise KeyProblem for a team, dataset, tier or link that the config lacks."""
    if len({variable_suffix(name) for name in spec.after}) < len(set(spec.after)):
        raise KeyProblem(("after",), "two of these names would share one variable. Rename one.")
    if config is None:
        return
    if spec.team is None and len(config.team_names) > 1:
        raise KeyProblem(("team",), f"say which team pays: {', '.join(config.team_names)}.")
    require_known(("team",), "team", spec.team, config.team_names)
    require_known(("datasets",), "dataset", spec.datasets, config.datasets)
    require_known(("tier",), "tier", spec.tier, config.tier_names)
    require_known(("io",), "link", spec.io, config.links)
    require_known(("links",), "link", spec.links, config.links)
    team = spec.team or next(iter(config.team_names))
    channels = [name for name in config.alerts.channels if config.alerts.channels_for(team, name)]
    require_known(("notify", "channel"), "channel", spec.notify.channel, channels)


def _submitted_before(
    stage: Stage, name: str, team: str, find_earlier: Callable[[str, str], Workload]
) -> Workload:
    """Return the earlier workload that a name in `after` means, if it can still succeed."""
    try:
        earlier = find_earlier(name, team)
    except NotFoundError as error:
        raise InputError(stage.tree.error(("after",), f"{error} Submit it first.")) from None
    is_failure_borne = earlier.state == "failed" and stage.spec.despite_failures
    if earlier.state in ("failed", "cancelled") and not is_failure_borne:
        problem = f"{name!r} ended as {earlier.state}, so this can't start. Retry that one first."
        raise InputError(stage.tree.error(("after",), problem))
    return earlier
