"""The leading server submits each schedule's file when its time comes, as the schedule's owner.

A run passes the same checks as any submission, with the config, roles and secrets of that moment.
Times that were missed make one run between them, and a time at which the last run is still live
makes none.
"""

import json
import logging
import threading
import time
from dataclasses import replace
from functools import partial

from burstlane.db import queries
from burstlane.db.inbox import Receipt
from burstlane.model.api.workloads import ENDED_STATES
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.events import Event, Submitted
from burstlane.model.roles import ForbiddenError, NotSignedInError
from burstlane.model.workload.routine import JobSchedule, ScheduleCameDue, next_time
from burstlane.policy.state import topics
from burstlane.server.installation import Installation
from burstlane.server.routes.submit import SubmitRequest, checked_submissions

log = logging.getLogger(__name__)

_MINUTE_S = 60
# A server that has just started may need this long to take the lead.
_FIRST_LOOK_S = 1


class ScheduleKeeper:
    """This looks at the schedules at the start of each minute."""

    def __init__(self, installation: Installation) -> None:
        self._installation = installation
        self._stopping = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._keep, name="schedules", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def submit_due(self, now: float) -> None:
        """Act on each schedule whose time has come by `now`."""
        installation = self._installation
        with installation.reading() as connection:
            schedules = queries.facts_on(connection, topics.SCHEDULES)
        zone = installation.fleet.config.time_zone
        for schedule in schedules.values():
            if schedule.is_stopped or next_time(schedule.cron, zone, schedule.done_until) > now:
                continue
            # Nothing is submitted while the installation is paused after a restore.
            if installation.loop.leads and installation.loop.ask(lambda leader: leader.acts):
                # With this key, two servers that both believe they lead make one run.
                key = json.dumps(["schedule", schedule.key, schedule.set_at, schedule.done_until])
                try:
                    events = self._events(schedule, now)
                except Exception as error:  # It stays due, and must not hold up those after it.
                    foreseen = isinstance(error, BurstlaneError | OSError)
                    log.warning("Schedule %s waits: %s", schedule.key, error, exc_info=not foreseen)
                else:
                    installation.loop.inbox.append(events, Receipt(key, "", ""))

    def _keep(self) -> None:
        wait_s: float = _FIRST_LOOK_S
        while not self._stopping.wait(wait_s):
            try:
                if self._installation.loop.leads:
                    self.submit_due(time.time())
            except Exception as error:  # Whatever it was, there has to be a next minute.
                if not self._stopping.is_set():
                    foreseen = isinstance(error, BurstlaneError | OSError)
                    log.warning("Schedules wait: %s", error, exc_info=not foreseen)
            wait_s = _MINUTE_S - time.time() % _MINUTE_S + 0.05

    def _events(self, schedule: JobSchedule, now: float) -> list[Event]:
        """Return what happens at one of the schedule's times: a run, or the reason for none."""
        installation = self._installation
        came_due = partial(ScheduleCameDue, now, schedule.key, schedule.set_at)
        try:
            owner = installation.identities.owner_of(schedule.owner, schedule.token, now)
            owner.require(schedule.team, "member")
            with installation.database.reading() as connection:
                states = queries.workload_states(connection, schedule.last_run)
            if live := [name for name, state in states.items() if state not in ENDED_STATES]:
                return [came_due("skipped", why=f"its last run, {live[0]}, had not ended.")]
            body = SubmitRequest.model_validate_json(schedule.request)
            jobs = checked_submissions(installation, owner, body, known_user=schedule.user)
        except (NotSignedInError, ForbiddenError) as error:
            why = f"its owner has lost access. {error} To start it again, submit its file."
            return [came_due("stopped", why=why)]
        except InputError as error:
            return [came_due("refused", why=str(error)[:2000])]
        runs = [Submitted(job.submitted_at, replace(job, schedule=schedule.name)) for job in jobs]
        return [*runs, came_due("submitted", tuple(job.id for job in jobs))]
