"""Services are reached at the operator's own gateways, or else at one beside this server."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from burstlane.db import queries
from burstlane.db.database import Database
from burstlane.gateway import embedded
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.events import Submission
from burstlane.model.wire.gateway import SHARED_PATH
from burstlane.policy.state import topics

_CHECK_S = 2

log = logging.getLogger(__name__)


class Gateways:
    """This knows the services' URLs, and keeps the embedded gateway running while it is needed."""

    def __init__(self, home: AppFolder, database: Database, config: Callable[[], Config]) -> None:
        self._home, self._database, self._config = home, database, config
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_one_running, name="gateway", daemon=True)

    @property
    def url(self) -> str | None:
        return self._config().gateway_url or embedded.url(self._home)

    def routes(self) -> dict[str, dict[str, Any]]:
        """Return the services' routes by lineage, as the leader last committed them."""
        with self._database.reading() as connection:
            return queries.facts_on(connection, topics.GATEWAY_ROUTES)

    def check_names(self, jobs: list[Submission]) -> None:
        """Refuse a service whose URL or model would be another's. In a URL, case does not count."""
        if services := [job for job in jobs if job.spec.kind == "service"]:
            routes = [entry["route"] for entry in self.routes().values()]
            owners = {route["name"].lower(): (route["name"], route["team"]) for route in routes}
            models = {model: route["name"] for route in routes for model in route.get("models", ())}
            for job in services:
                if job.name.lower() == SHARED_PATH:
                    raise InputError(f"/{SHARED_PATH} is for all models. Choose another name.")
                for model in job.spec.model:
                    if models.setdefault(model, job.name) != job.name:
                        raise InputError(
                            f"Another service has the model {model!r}, and requests are routed by "
                            "that name. Choose another, and give it to the model server too."
                        )
                name, team = owners.setdefault(job.name.lower(), (job.name, job.team))
                if (name, team) != (job.name, job.team):
                    whose = "This team" if team == job.team else "Another team"
                    raise InputError(
                        f"{whose} has a service named {name!r}, and the name is part of its URL, "
                        "where case does not count. Choose another."
                    )

    def open_for(self, jobs: list[Submission]) -> list[str]:
        """Return the services' URLs, and start the embedded gateway so that they work at once."""
        if not (names := [job.name for job in jobs if job.spec.kind == "service"]):
            return []
        url = self._config().gateway_url or embedded.ensure(self._home)
        return [f"{url}/{name}" for name in names]

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Stop watching the embedded gateway. It is left running if it has a service to serve."""
        self._stopped.set()
        self._thread.join()
        try:
            if not self.routes():
                embedded.stop(self._home)
        except BurstlaneError as error:
            log.warning("The gateway is left running: %s", error)

    def _keep_one_running(self) -> None:
        said = None
        while not self._stopped.wait(_CHECK_S):
            try:
                if not self._config().gateway_url and self.routes():
                    embedded.ensure(self._home)
                said = None
            except (BurstlaneError, OSError) as error:
                if str(error) != said:
                    log.error("The gateway could not be started: %s", said := str(error))
