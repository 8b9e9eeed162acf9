"""Tables with a row for each job are read as a history."""

import bz2
import gzip
import lzma
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.histories import remarks, size

JOBS = [
    (datetime(2025, 1, 31, 9), 5400, 8),
    (datetime(2025, 1, 31, 10), 90000, 2),
    (datetime(2025, 2, 1, 15, 30), 1800, 1),
]
SIZE = (3, 62.5, 10)
START = "2025-01-31T09:00:00Z"


def table(header="submit,duration,gpus", time=str, duration=str, gpus=str, delimiter=","):
    rows = [delimiter.join([time(t), duration(d), gpus(n)]) for t, d, n in JOBS]
    return "\n".join([header.replace(",", delimiter), *rows, ""])


def unix(moment):
    return moment.replace(tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.000 +0000 UTC", "%Y/%m/%d %H:%M", "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p", "%d.%m.%Y %H:%M:%S", "%d-%b-%y %H:%M", "%B %d, %Y at %I:%M:%S %p",
        "%a %b %d %H:%M:%S UTC %Y", "%a, %d %b %Y %H:%M:%S GMT", "%Y%m%dT%H%M%SZ", "%Y%m%d%H%M%S",
        "%Y年%m月%d日 %H:%M", "%H:%M %d/%m/%Y",
    ],
)  # fmt: skip
def test_date_spellings(read, spelling):
    summary = read(table(time=lambda t: t.strftime(spelling), delimiter=";"))
    assert (size(summary), summary["start"]) == (SIZE, START)


@pytest.mark.parametrize(
    "time",
    [
        lambda t: f"{unix(t):.0f}",
        lambda t: f"{unix(t) * 1e3:.0f}",
        lambda t: f"{unix(t) * 1e9:.0f}",
        lambda t: f"{unix(t) / 86400 + 25569:.7f}",
        lambda t: f"{t + timedelta(hours=5.5)}+05:30",
        lambda t: f"{t - timedelta(hours=8)} PST",
    ],
)
def test_numbered_and_zoned_times(read, time):
    summary = read(table(time=time))
    assert (size(summary), summary["start"]) == (SIZE, START)


@pytest.mark.parametrize(
    ("name", "duration"),
    [
        ("Run time (h)", lambda s: str(s / 3600).replace(".", ",")),
        ("duration_minutes", lambda s: str(s // 60)),
        ("DURATIONMS", lambda s: str(s * 1000)),
        ("Hours", lambda s: str(s / 3600)),
        ("elapsed", lambda s: str(timedelta(seconds=s))),
        ("elapsed", lambda s: f"{s // 86400}-{s // 3600 % 24:02}:{s // 60 % 60:02}:00"),
        ("Duration [h:mm]", lambda s: f"{s // 3600}:{s // 60 % 60:02}"),
        ("runtime", lambda s: f"{s // 3600}h {s // 60 % 60}m"),
        ("runtime", lambda s: f"PT{s // 60}M"),
        ("duration", lambda s: f"{s:,.1f}".replace(",", "\N{NO-BREAK SPACE}").replace(".", ",")),
    ],
)
def test_duration_spellings(read, name, duration):
    text = table(f"Submitted at,{name},Number of GPUs", duration=duration, delimiter=";")
    assert size(read(text)) == SIZE


@pytest.mark.parametrize("spelling", ["A100:{}", "{} x A100", "{}xA100", "A100 x{}"])
def test_gpus_with_their_model(read, spelling):
    jobs = read.history(table(gpus=spelling.format)).jobs
    assert (jobs.gpus.tolist(), set(jobs.gpu_model)) == ([8, 2, 1], {"A100"})


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_compressed(read, pack):
    assert size(read(pack(table().encode()))) == SIZE
    assert "can't be unpacked" in read.refusal(pack(table().encode())[:-12])


@pytest.mark.parametrize(
    ("text", "flags", "hours"),
    [
        ("submit,duration_h,gpus\n01/02/2025,2,1", ["--date-order", "dmy"], 2),
        ('submit,duration_h,gpus\n2025-01-01,"1,500",1', ["--decimal", "comma"], 1.5),
        ("submit;duration_h;gpus\n2025-01-01;1.500;1", ["--decimal", "comma"], 1500),
        ("submit\tduration_h\tgpus\n2025-01-01\t1.500\t1", ["--decimal", "point"], 1.5),
        ("submit,duration,gpus\n2025-01-01,1:30,1", ["--duration-unit", "h"], 1.5),
        ("submit,duration (ticks),gpus\n2025-01-01,90,1", ["--duration-unit", "min"], 1.5),
        ("submit,duration,gpus\n2025-01-01,2,1\n2025-01-05,3,1", ["--duration-unit", "h"], 5),
        ("submit,duration_h,gpus\n45000,2,1", ["--time-unit", "excel"], 2),
        ("submit,duration_h,gpus\n2025-01-01 10:00 IST,2,1", ["--timezone", "Asia/Kolkata"], 2),
        ("2025-01-01,7200,1\n2025-01-02,3600,1", ["--columns", "submit,duration,gpus"], 3),
        ("Ab,Sek,Anz\n2025-01-01,7200,2", ["--columns", "submit=Ab,duration=sek,gpus=Anz"], 4),
        ("submit,duration_h,cpus\n2025-01-01,2,16", ["--processors-per-gpu", "8"], 4),
        ("submit,duration_h,gpus\n0,2,1\n0,#REF!,1", ["--skip-bad-rows"], 2),
        ("submit,duration_h,gpus\n0,2,1,1\n0,2,1", ["--skip-bad-rows"], 2),
    ],
)  # fmt: skip
def test_a_refusal_names_the_flag_that_settles_it(read, text, flags, hours):
    assert flags[0] in read.refusal(text)
    assert read(text, *flags)["gpu_hours"] == hours


def test_another_column_can_settle_the_order_of_dates(read):
    summary = read("start,end,gpus\n01/02/2025 00:00,13/02/2025 00:00,1")
    assert summary["gpu_hours"] == 12 * 24
    assert "day first" in remarks(summary)


def test_a_job_across_a_change_of_clocks(read):
    text = "start,end,gpus\n2025-03-30 00:00,2025-03-30 03:00,1"
    assert read(text)["gpu_hours"] == 3
    assert read(text, "--timezone", "Europe/London")["gpu_hours"] == 2
    assert (
        read(text.replace("start,end", "start (Europe/London),end (Europe/London)"))["gpu_hours"]
        == 2
    )


def test_days_and_times_in_separate_columns(read):
    summary = read("Start date,Start time,Hours,GPUs\n2025-01-31,09:00,2,4")
    assert (summary["start"], summary["gpu_hours"]) == (START, 8)


def test_the_summary_uses_starts_and_replay_has_submissions(read):
    summary = read("submit,start,end,gpus\n0,0,3600,4\n0,3600,7200,4")
    assert (summary["peak_gpus"], summary["peak_gpus_from_submit"]) == (4, 8)
    assert summary["wait_p50_s"] == 1800


@pytest.mark.parametrize(
    "text",
    [
        "submit,duration_h,nodes,gpus_per_node\n0,2,2,4",
        "submit,duration_h,gpu_hours\n0,2,16",
        "submit,gpus,gpu_hours\n0,8,16",
        "end,duration_h,gpus\n9000,2,8",
        "submit,wait_s,runtime_h,gpus_requested,gpus_allocated\n0,5,2,16,8",
        "start,end,walltime,gpus\n0,7200,24:00:00,8",
        "start,end,duration,gpus\n0,7200,120,8",
        "job,gpu,total_gpus,start,hours\nx,A100,8,0,2",
        '[{"submit": 0, "resources": null, "duration_s": 7200, "gpus": 8}]',
        '{"columns": ["submit", "duration_s", "gpus"], "data": [[0, 7200, 8]]}',
        '{"submit": [0], "duration_s": [7200], "gpus": [8]}',
    ],
)
def test_other_ways_to_give_a_job(read, text):
    assert size(read(text)) == (1, 16, 8)


def test_every_row_is_accounted_for(read):
    text = """id,state,submit,start,end,gpus
a,done,2025-01-01 00:00,2025-01-01 00:00,2025-01-01 04:00,1
a,done,2025-01-01 00:00,2025-01-01 00:00,2025-01-01 04:00,1
b,running,2025-01-01 01:00,2025-01-01 02:00,,2
c,pending,2025-01-01 01:00,,,4
d,done,2025-01-01 01:00,2025-01-01 01:00,2025-01-01 02:00,0
e,done,2025-01-01 01:00,2025-01-01 01:00,2025-01-01 02:00,n/a
f,failed,2025-01-01 01:00,2025-01-01 01:00,,1
g,done,2025-01-0"""
    summary = read(text)
    assert size(summary) == (2, 8, 3)
    for remark in [
        "1 repeated record", "1 job still running", "1 job that never started", "1 job with no GPU",
        "no number of GPUs, from line 7", "no duration or end, from line 8",
        "line 9: it is cut short", "--until",
    ]:  # fmt: skip
        assert remark in remarks(summary)
    assert read(text, "--until", "2025-01-01T12:00")["running_gpu_hours"] == 20


def test_identical_rows_with_no_id_are_separate_jobs(read):
    summary = read("submit,hours,gpus\n0,1,2\n0,1,2")
    assert size(summary) == (2, 4, 4)
    assert "no job id" in remarks(summary)


def test_jobs_with_an_unknown_duration_column_do_not_pass_for_a_series(read):
    text = "time,Laufzeit,gpus\n0,60,1\n7,60,2\n500,60,1\n520,60,4\n4000,60,1"
    assert "duration=NAME" in read.refusal(text)


@pytest.mark.parametrize(
    ("row", "problem"),
    [("0,-5,1", "out of range"), ("0,inf,1", "out of range"), ("0,5,lots", "not a number of GPUs")],
)
def test_a_bad_cell_is_named_with_its_line(read, row, problem):
    message = read.refusal(f"Report\n\nsubmit,hours,gpus\n0,1,1\n{row}")
    assert "line 5" in message and problem in message
