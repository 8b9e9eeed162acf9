"""Files and folders are found, unpacked and joined into one history."""

import gzip
import io
import json
import sys
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from burstlane.cli.commands.plan.history_options import print_summary
from burstlane.model.errors import InputError
from burstlane.planner.history import files, read_history, summarise
from tests.support.histories import remarks, size

JOB = "submit,hours,gpus\n0,1,2\n"


def swf_row(number, wait, run, processors, status=1):
    return f"{number} 0 {wait} {run} {processors} -1 -1 4 -1 -1 {status} 1 3 -1 -1 1 -1 -1\n"


def test_swf_counts_gpus_only_when_told_how(read):
    rows = [(1, 0, 3600, 8), (1, 0, 1800, 8, 2), (2, 3600, 3600, -1), (3, 0, -1, 8)]
    text = "; UnixStartTime: 1000000000\n" + "".join(swf_row(*row) for row in rows)
    summary = read(text)
    assert (summary["gpu_hours"], summary["processor_hours"]) == (None, 12)
    assert "--processors-per-gpu" in remarks(summary)
    summary = read(text, "--processors-per-gpu", "4")
    assert (size(summary), summary["start"]) == ((2, 3, 2), "2001-09-09T01:46:40Z")


def test_a_folder_with_a_team_for_each_file(tmp_path):
    contents = {"a.csv": JOB, "b.csv": JOB + "9,1,1", "copy.csv": JOB, "README.md": "Notes"}
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    steps = []
    history = read_history([tmp_path], progress=lambda *step: steps.append(step))
    assert history.jobs.team.tolist() == ["a", "b", "b"]
    assert steps == [(1, 3), (2, 3), (3, 3)]
    assert "README.md" in history.notes[-4] and "counts once" in history.notes[-3]


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(JOB.encode())))
    assert size(summarise(read_history(["-"]))) == (1, 2, 2)


def test_dates_and_offsets_share_no_clock(read):
    assert "no clock" in read.refusal((JOB, "submit,hours,gpus\n2025-01-01,1,1"))


def test_the_size_limit_holds_after_unpacking(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    assert "split it" in read.refusal(gzip.compress(JOB.encode() * 100))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("submit,hours,gpus\n", "no rows"),
        ("submit,hours,gpus\n0,,1", "only rows with no duration"),
        (bytes(range(256)), "not text"),
        (b"PAR1\x15", "Parquet"),
        ("<!DOCTYPE html><p>Sign in", "web page"),
        ('{"jobs": [\n{"a": 1}', "line 2"),
        ("[" * 100_000, "nests too deeply"),
        ('{"jobs": []}', "lists nothing"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_refusals(read, content, cause):
    assert cause in read.refusal(content)


@pytest.mark.parametrize(
    "flags",
    [
        ("--timezone", "Mars/Base"),
        ("--until", "soon"),
        ("--columns", "gups=gpus"),
        ("--columns", "gpus=cards,team=squad"),
        ("--requests-per-gpu", "nan"),
        ("--sample-interval", "0"),
    ],
)
def test_a_bad_flag_is_named(read, flags):
    assert flags[0] in read.refusal(JOB, *flags)


def test_the_printed_summary_shows_what_was_read_as_plain_text(read, capsys):
    print_summary(read("submit,hours,gpus (\x07)\n0,1500,2\n"))
    printed = capsys.readouterr().out
    assert "duration = hours" in printed and "3,000" in printed and "--time-unit" in printed
    assert "\x07" not in printed


NAMES = (
    "submit start end time date duration hours wait gpus gpu gpu_hours gpus_per_node nodes id team "
    "state gpu_util index pending capacity requests rps input_tokens AllocTRES JobID Elapsed"
)
CELLS = [
    *["", "0", "1", "2", "60", "0.5", "-1", "1e300", "1e-300", "nan", "45000.5", "1750000000", "x"],
    *["2025-01-01 10:00", "2025-01-02T00:00:00Z", "9999-12-31", "1/2/25", "10:00:00", "1,5", "2h"],
    *["RUNNING", "gres/gpu=2", "Total", '"', "900000000000"],
]


@st.composite
def tables(draw):
    header = draw(st.lists(st.sampled_from(NAMES.split()), min_size=1, max_size=5))
    columns = [draw(st.lists(st.sampled_from(CELLS), min_size=1, max_size=2)) for _ in header]
    rows = draw(st.lists(st.tuples(*map(st.sampled_from, columns)), min_size=1, max_size=4))
    return "\n".join(map(";".join, [header, *rows]))


@pytest.mark.filterwarnings("error")
@settings(
    max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(tables(), st.sampled_from([(), ("--skip-bad-rows",), ("--metric", "gpus")]))
def test_any_table_is_read_or_refused_with_a_reason(read, text, flags):
    with suppress(InputError):
        summary = read(text, *flags)
        json.dumps(summary, allow_nan=False)
        assert summary["gpu_hours"] is None or summary["gpu_hours"] >= 0
