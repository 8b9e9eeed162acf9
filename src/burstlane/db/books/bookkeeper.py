"""This module writes a journal's part of the books: the ledger, roll-ups, alerts and audit log."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import fields
from typing import Any, TypeVar, cast

from sqlalchemy import Connection, insert, select

from burstlane.db import queries, tables
from burstlane.db.books import (
    alerts,
    audit_log,
    config_history,
    dataset_locations,
    key_use,
    totals,
    use,
)
from burstlane.db.books.postings import Key, Postings, Sums
from burstlane.db.codec import decode
from burstlane.model.events import Submission
from burstlane.policy.state import topics
from burstlane.policy.state.journal import AuditEntry, Journal
from burstlane.policy.state.state import State

_LEDGER_COLUMNS = [column.name for column in tables.ledger.c if not column.primary_key]
_AUDIT_FIELDS = [field.name for field in fields(AuditEntry)]

Record = TypeVar("Record")


def write_books(connection: Connection, journal: Journal, state: State, now: float) -> None:
    """Write the journal to the books. Call it after its records, in the same transaction."""
    _Bookkeeper(connection, journal, state).write(now)


class _Bookkeeper:
    """A bookkeeper writes one journal, and looks up in the state what the journal only names."""

    def __init__(self, connection: Connection, journal: Journal, state: State) -> None:
        self._connection, self._journal, self._state = connection, journal, state
        self._config = state.fleet.config
        self._workloads = _journalled_or_live(journal.workloads, state.workloads)
        self._locations: list[
            tuple[dataset_locations.DatasetLocation, float, str | None, bool]
        ] = []

    def write(self, now: float) -> None:
        """Write every part of the books. The audit log comes last, as it holds up other writers."""
        connection, journal, config = self._connection, self._journal, self._config
        audit = [self._with_its_subject(entry) for entry in journal.audit]
        dataset_locations.note(connection, self._locations)
        loads = [entry for entry in audit if entry["action"] == "configure"]
        if loads:
            audit += self._follow_config(loads[-1])
        if journal.ledger:
            rows = [
                {name: getattr(entry, name) for name in _LEDGER_COLUMNS} for entry in journal.ledger
            ]
            connection.execute(insert(tables.ledger), rows)
            nodes = _journalled_or_live(journal.nodes, self._state.nodes)
            totals.store_rentals(connection, totals.rental_rows(config, journal.ledger, nodes))
        named = {entry.workload for entry in journal.ledger}
        named |= {served.workload for served in journal.served}
        jobs = {name: job for name in named if name and (job := self._job(name))}
        postings = self._postings(jobs)
        key_use.store(connection, journal.served, jobs, config)
        if loads or any(topic == topics.SURVEYS.stored_name for topic, _ in journal.facts):
            totals.mark_capacity(connection, postings, config, now)
        totals.store(connection, postings.by_day)
        use.store(connection, journal.measurements, config.time_zone)
        alerts.store(connection, journal.alerts, config.alerts)
        audit_log.append(connection, [self._with_its_place(entry) for entry in audit])

    def _postings(self, jobs: Mapping[str, Submission]) -> Postings:
        """Return what the journal adds to the daily totals: costs, requests, tasks and runs."""
        journal, pools = self._journal, self._config.pools
        services = {name: job.name for name, job in jobs.items() if job.spec.kind != "job"}
        postings = Postings(self._state.fleet, services)
        postings.add_ledger(journal.ledger)
        for served in (served for served in journal.served if served.workload in jobs):
            home = served.pool not in pools or pools[served.pool].owned
            counts = Sums(requests=served.requests, tokens=served.tokens, tasks=served.tasks)
            postings.add_count(served.at, _count_key(jobs[served.workload], "served", home), counts)
        for attempt in filter(None, journal.attempts.values()):
            if attempt.outcome == "succeeded" and attempt.ended_at is not None:
                job = self._workloads[attempt.workload].job
                key = _count_key(job, "served", attempt.market == "owned")
                postings.add_count(attempt.ended_at, key, Sums(tasks=job.spec.kind == "job"))
        self._count_runs(postings)
        return postings

    def _count_runs(self, postings: Postings) -> None:
        """Count the jobs that have ended. One counts as burst if any of it ran on a rented node."""
        workloads = self._journal.workloads.values()
        ended = [
            workload
            for workload in workloads
            if workload.ended_at is not None and workload.job.spec.kind == "job"
        ]
        rows, rented = tables.ledger.c, set[str]()
        for some in queries.in_batches([workload.job.id for workload in ended]):
            query = select(rows.workload).where(rows.workload.in_(some), rows.market != "owned")
            rented.update(self._connection.execute(query.distinct()).scalars())
        for workload in ended:
            if workload.cost or workload.state == "succeeded":
                key = _count_key(workload.job, "runs", workload.job.id not in rented)
                sums = Sums(runs=workload.state == "succeeded", run_cost=workload.cost)
                postings.add_count(workload.ended_at or 0, key, sums)

    def _job(self, workload: str) -> Submission | None:
        """Return a workload's submission, from the database if it is not live.

        Counts and corrections may arrive after a workload has ended, or after a restore.
        """
        if live := self._workloads.get(workload):
            return live.job
        query = select(tables.workloads.c.job).where(tables.workloads.c.id == workload)
        stored = self._connection.execute(query).scalar()
        return decode(Submission, stored) if stored else None

    def _with_its_subject(self, entry: AuditEntry) -> dict[str, Any]:
        """Return the entry as a row that says who submitted the work and which data it holds.

        Where that data lies is noted too, for `write` to store.
        """
        row = {name: getattr(entry, name) for name in _AUDIT_FIELDS}
        workload, config = self._workloads.get(entry.workload or ""), self._config
        if workload is None:
            return row
        job, details = workload.job, entry.details or {}
        attempt = self._journal.attempts.get(details.get("attempt", ""))
        if entry.action == "submit":
            row["actor"] = entry.actor or job.actor or job.user
            found = dataset_locations.of_submission(config, job)
        elif entry.action in ("allocate", "release") and attempt:
            task = self._journal.tasks.get(attempt.task) or self._state.tasks.get(attempt.task)
            found = dataset_locations.of_attempt(
                config, job, attempt, task.datasets_seen if task else ()
            )
        else:
            return row
        if found:
            row["details"] = details | {
                "datasets": sorted({location.dataset for location in found})
            }
        self._locations += [
            (location, entry.at, job.id, entry.action == "allocate") for location in found
        ]
        return row

    def _with_its_place(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row with its pool's country and region filled in."""
        if pool := self._config.pools.get(row.get("pool") or ""):
            row["country"] = row.get("country") or pool.country
            row["region"] = row.get("region") or pool.region or pool.country
        return row

    def _follow_config(self, load: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield audit entries for what a newly loaded config has changed.

        Each copy of a dataset that the change leaves outside its tier gets an entry too.
        """
        connection, config, at = self._connection, self._config, load["at"]
        before, after = config_history.replace_settings(connection, config)
        dataset_locations.note(
            connection,
            [(location, at, None, False) for location in dataset_locations.of_config(config)],
        )
        if before is None:
            load["details"] = {"settings": after}
            return
        if before["installation"]["currency"] != config.currency:
            totals.forget_prices(connection)
        changes = list(config_history.changes(before, after, at))
        yield from changes
        subjects = {change["details"]["subject"] for change in changes}
        any_tier = any(subject.startswith("tiers.") for subject in subjects)
        touched = [name for name in config.datasets if any_tier or f"datasets.{name}" in subjects]
        for place in dataset_locations.places(connection, config, touched):
            if place["remove"]:
                name, what = place["dataset"], place["remove"]
                message = f"{name} is {config.datasets[name].tier}: remove {what}"
                about = {key: place.get(key) for key in ("team", "pool", "region", "country")}
                yield {"at": at, "action": "residency", "message": message, **about}


def _count_key(job: Submission, kind: str, home: bool) -> Key:
    market = "owned" if home else "burst"
    return Key("", job.team, market=market, kind=kind, type=job.spec.type, workload=job.id)


def _journalled_or_live(
    journalled: dict[str, Record], live: Mapping[str, Record]
) -> Mapping[str, Record]:
    """Look records up in the journal, which also has those that just ended, and then the state."""
    return ChainMap(journalled, cast("MutableMapping[str, Record]", live))
