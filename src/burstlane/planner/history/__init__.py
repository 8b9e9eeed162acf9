"""Reads a cluster's past from the files that its operators already have."""

from burstlane.planner.history.curve import Curve
from burstlane.planner.history.options import ReadOptions
from burstlane.planner.history.reader import read_history
from burstlane.planner.history.records import History, Jobs, Series, Source, Traffic
from burstlane.planner.history.summary import summarise

__all__ = [
    "Curve",
    "History",
    "Jobs",
    "ReadOptions",
    "Series",
    "Source",
    "Traffic",
    "read_history",
    "summarise",
]
