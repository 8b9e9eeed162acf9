"""sacct's exports are read as a history."""

import pytest

from tests.support.histories import remarks, size

HEADER = ["JobID", "JobName", "User", "State", "Submit", "Start", "End", "Elapsed", "AllocTRES"]
T0, T1, T3 = (f"2025-01-01T0{hour}:00:00" for hour in (0, 1, 3))
TRES = "billing=8,cpu=8,gres/gpu:a100=4,gres/gpu=4,gres/gpumem=9G,mem=8G,node=2"
ROWS = [
    ["7", "train", "ana", "CANCELLED by 1001", T0, T1, T3, "02:00:00", TRES],
    ["7.batch", "batch", "", "CANCELLED", T1, T1, T3, "02:00:00", TRES],
    ["7.0", "python", "", "CANCELLED", T1, T1, T3, "02:00:00", TRES],
    [
        "8_1",
        "sweep",
        "bo",
        "RUNNING",
        T0,
        T0,
        "Unknown",
        "1-00:00:00",
        "gres/gpu:t4=1,gres/gpu:l4=1",
    ],
    ["8_[2-9]", "sweep", "bo", "PENDING", T0, "Unknown", "Unknown", "00:00:00", ""],
    ["9+0", "prep", "bo", "COMPLETED", T0, T0, T1, "01:00:00", "cpu=1,node=1"],
]
SIZE = (2, 56, 6)
WIDTHS = [12, 10, 9, 10, 19, 19, 19, 10, 80]


def parsable(delimiter="|", rows=(HEADER, *ROWS), ending=""):
    return "".join(delimiter.join(row) + ending + "\n" for row in rows)


def fixed_width(rows, widths=WIDTHS):
    """As sacct pads: to a number of bytes, with a + where it cuts."""

    def cell(text, width):
        raw = text.encode()
        return raw[: width - 1] + b"+" if len(raw) > width else raw.rjust(width)

    return b"".join(b" ".join(map(cell, row, widths)) + b" \n" for row in rows)


def ruled(rows, widths=WIDTHS):
    return fixed_width([HEADER, ["-" * width for width in widths], *rows], widths)


def named(name):
    return [[ROWS[0][0], name, *ROWS[0][2:]], *ROWS[1:]]


@pytest.mark.parametrize(
    "delimiter", ["|", ";", "\t", ",", "☃", "|#", "||", "^|^", "<SEP>", "\x1f", "@@@"]
)
@pytest.mark.parametrize("ends_lines", [False, True])
def test_any_delimiter_with_or_without_a_header(read, delimiter, ends_lines):
    ending = delimiter * ends_lines
    assert size(read(parsable(delimiter, ending=ending))) == SIZE
    headless = parsable(delimiter, ROWS, ending)
    assert size(read(headless, "--columns", ",".join(HEADER) + "%80")) == SIZE
    assert "--columns" in read.refusal(headless)


def test_fixed_width(read):
    assert size(read(b"$ sacct -a\n" + ruled(ROWS))) == SIZE
    assert size(read(ruled(named("訓練é")))) == SIZE
    assert size(read(fixed_width(ROWS), "--columns", ",".join(HEADER))) == SIZE


def test_a_cut_that_hides_gpus_is_refused(read):
    assert "--parsable2" in read.refusal(ruled(ROWS, [*WIDTHS[:-1], 10]))
    assert size(read(ruled(ROWS, [*WIDTHS[:-1], 50]))) == SIZE


def test_array_tasks_whose_ids_are_cut_stay_apart(read):
    tasks = [[f"123456789_10{task}", *ROWS[0][1:]] for task in range(3)]
    step = ["123456789_100.batch", *ROWS[1][1:]]
    assert size(read(ruled([*tasks, step]))) == (3, 24, 12)


@pytest.mark.parametrize("name", ["a|b||c", "two\nlines", "a\n\nb || c\nd", '"open', 'say "hi"'])
def test_free_text_is_not_quoted(read, name):
    assert size(read(parsable(rows=[HEADER, *named(name)]))) == SIZE


def test_a_line_break_in_the_last_field(read):
    rows = [[*HEADER, "SubmitLine"], *([*row, "sbatch --wrap a\nb || c"] for row in ROWS)]
    assert size(read(parsable(rows=rows))) == SIZE


def test_nodes_model_and_notes(read):
    history = read.history(parsable())
    assert (history.jobs.nodes[0], history.jobs.gpu_model[0]) == (2, "a100")
    for remark in ("2 job steps", "1 job that never started", "1 job with no GPU", "1 job still"):
        assert remark in " ".join(history.notes)


def test_overlapping_exports_and_requeues(read):
    ended = [*ROWS[3][:3], "COMPLETED", T0, T0, "2025-01-03T00:00:00", "2-00:00:00", ROWS[3][-1]]
    requeued = [*ROWS[0][:5], T3, "2025-01-01T04:00:00", "01:00:00", TRES]
    summary = read((parsable(), parsable(rows=[HEADER, ROWS[0], ended, requeued])))
    assert size(summary) == (3, 8 + 96 + 4, 6)
    assert summary["running_gpu_jobs"] == 0


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("AllocGRES", "gpu:4"),
        ("AllocGRES", "gpu:tesla:4(IDX:0,1,2,3)"),
        ("AllocTRES|AllocGRES", "cpu=1|gpu:4"),
        ("ReqTRES|AllocTRES", "gres/gpu=1|gres/gpu=4"),
        ("ReqTRES", "cpu=1,gres/gpu=4"),
        ("ReqGRES|NNodes", "gpu:2|2"),
    ],
)
def test_older_and_partial_formats(read, columns, cells):
    assert size(read(f"JobID|Start|Elapsed|{columns}\n1|{T0}|30:00|{cells}")) == (1, 2, 4)


def test_the_default_format_says_how_to_export(read):
    text = "JobID|JobName|Partition|Account|AllocCPUS|State|ExitCode\n1|a|gpu|x|4|COMPLETED|0:0"
    assert "AllocTRES" in read.refusal(text)


def test_after_a_spreadsheet_turned_ids_and_times_into_numbers(read):
    job, step = ([*row[:7], "0.08333333", TRES] for row in (ROWS[0], ["7", *ROWS[2][1:]]))
    step[5] = "2025-01-01T01:00:05"
    assert size(read(parsable(";", [HEADER, job, step]))) == (1, 8, 4)


def test_json_with_wrapped_numbers_and_a_job_that_waits(read):
    def job(number, state, start, elapsed, *allocated):
        wrapped = {"set": True, "infinite": False, "number": start}
        return {
            "job_id": number,
            "state": {"current": [state]},
            "time": {"submission": 1700000000, "start": wrapped, "end": 0, "elapsed": elapsed},
            "tres": {
                "allocated": [{"type": "gres", "name": name, "count": 2} for name in allocated]
            },
            "steps": [{"tres": {"allocated": [{"type": "gres", "name": "gpu", "count": 2}]}}],
        }

    jobs = [
        job(1, "RUNNING", 1700000060, 3600, "gpu", "gpu:a100", "gpumem"),
        job(2, "PENDING", 0, 0),
    ]
    summary = read({"errors": [], "jobs": jobs})
    assert size(summary) == (1, 2, 2)
    assert "1 job that never started" in remarks(summary)
