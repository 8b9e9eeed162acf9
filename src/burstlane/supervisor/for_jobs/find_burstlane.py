"""This file stands on a job's PYTHONPATH as `burstlane`, and replaces itself with the package.

A burstlane that the job has installed goes first. Otherwise it is the supervisor's own, and none of
the packages that lie beside that one become importable. The clients that it may need go last on the
module path.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_LEAST_PYTHON = (3, 10)

_here = Path(__file__).parent.parent
_elsewhere = [entry for entry in sys.path if not Path(entry, "burstlane.home").exists()]
_spec = PathFinder.find_spec("burstlane", _elsewhere)
# A plain folder of that name, such as one that holds workload files, is no package.
if _spec is None or _spec.origin is None:
    if sys.version_info[:2] < _LEAST_PYTHON:
        raise ImportError(f"burstlane needs Python 3.10 or later, and this is {sys.version}.")
    _spec = PathFinder.find_spec("burstlane", [(_here / "burstlane.home").read_text("utf-8")])
if _spec is None or _spec.loader is None:
    raise ImportError(f"burstlane is no longer where {_here / 'burstlane.home'} says.")
sys.path += filter(None, os.environ.get("BURSTLANE_SPARES", "").split(":"))
sys.modules["burstlane"] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["burstlane"])
