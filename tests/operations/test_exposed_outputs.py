"""Restricted outputs are not sent to where looser work has already been told to read."""

import pytest

from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.events import Submission
from burstlane.model.workload.remote import RemotePlace, ResolvedInput
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.operations.intake.exposed_outputs import refuse_exposed_outputs
from tests.support.policy import home

CONFIG = Config.model_validate(
    {
        "pools": {"home": home()},
        "teams": {"clinic": {}, "web": {}},
        "datasets": {"notes": {"tier": "uk-only", "teams": ["clinic"]}},
    }
)
FIT = Submission(
    "1",
    "fit",
    "clinic",
    WorkloadSpec.model_validate({"run": "x", "datasets": ["notes"], "outputs": "s3://lab/runs"}),
    0,
    destination=RemotePlace("s3://lab/runs/fit/1"),
)


def reader(url, team="clinic", tier="open"):
    spec = WorkloadSpec.model_validate({"run": "x", "datasets": [], "tier": tier})
    inputs = (ResolvedInput("runs", RemotePlace(url), 1, "v1"),)
    return Submission("2", "report", team, spec, 0, inputs=inputs)


def test_a_looser_reader_in_the_queue_or_in_the_same_file_is_refused():
    with pytest.raises(InputError, match="where report reads"):
        refuse_exposed_outputs(CONFIG, [FIT], lambda: [reader("s3://lab/runs")])
    with pytest.raises(InputError, match="where report reads"):
        refuse_exposed_outputs(CONFIG, [FIT, reader("s3://lab")], list)
    with pytest.raises(InputError, match="another team's workload"):
        refuse_exposed_outputs(CONFIG, [FIT], lambda: [reader("s3://lab", "web", "uk-only")])
    harmless = [reader("s3://lab/runs", tier="uk-only"), reader("s3://lab/runs/other")]
    refuse_exposed_outputs(CONFIG, [FIT], lambda: harmless)
