"""This module sets up a long-running process's log: lines for people, or JSON for a collector."""

import json
import logging
import os
from datetime import UTC, datetime

from burstlane.model.errors import InputError, near_miss

_LEVELS = ("debug", "info", "warning", "error")


def start_logging(level: str) -> None:
    """Log to standard error, at `level` unless a variable says otherwise.

    Only our own loggers follow the level, since libraries' debug lines may hold credentials.
    """
    handler = logging.StreamHandler()
    as_json = _chosen("BURSTLANE_LOG_FORMAT", "text", ("text", "json")) == "json"
    handler.setFormatter(_Json() if as_json else _Text("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("burstlane").setLevel(_chosen("BURSTLANE_LOG_LEVEL", level, _LEVELS).upper())


def _chosen(variable: str, default: str, choices: tuple[str, ...]) -> str:
    word = (os.environ.get(variable) or default).lower()
    if word not in choices:
        raise InputError(f"{variable} is {word[:40]!r}. {near_miss(word, choices)}")
    return word


class _Text(logging.Formatter):
    """This formatter writes lines for people."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        """Indent continuation lines, so that text from a job can't pass for a line of ours."""
        return super().formatMessage(record).replace("\r", " ").replace("\n", "\n    ")


class _Json(logging.Formatter):
    """This formatter writes one JSON object for each record."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "error": self.formatException(record.exc_info) if record.exc_info else None,
            **getattr(record, "about", {}),
        }
        return json.dumps({key: value for key, value in line.items() if value is not None})
