"""Spreadsheets are read as a history."""

import io
import zipfile
from datetime import datetime, timedelta

import openpyxl
import pytest

from tests.support.histories import remarks, size

HEADER = ["Submitted", "Duration", "GPUs"]
JOBS = [
    HEADER,
    [datetime(2025, 2, 1, 9), timedelta(hours=26), 2],
    [datetime(2025, 2, 1, 10), timedelta(minutes=30), 8],
]


def workbook(duration_format=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in sheet["B"] if duration_format else ():
            cell.number_format = duration_format
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize("duration_format", [None, "h:mm:ss"])
def test_dates_and_durations_as_cells_store_them(read, duration_format):
    assert size(read(workbook(duration_format, Jobs=JOBS))) == (2, 56, 10)


def test_the_table_is_found_among_notes_titles_and_totals(read):
    rows = [["GPU report"], [], *([None, *row] for row in JOBS), [None, "Total", None, 10]]
    summary = read(workbook(Notes=[["Author", "Ops"], ["Source", "sacct"]], Jobs=rows, Empty=[]))
    assert size(summary) == (2, 56, 10)
    assert "not Notes" in remarks(summary) and "totals in row 6" in remarks(summary)


def test_two_histories_need_a_choice(read):
    book = workbook(January=JOBS[:2], February=JOBS)
    assert "--sheet" in read.refusal(book)
    assert read(book, "--sheet", "february")["gpu_jobs"] == 2
    assert "January" in read.refusal(book, "--sheet", "March")


def test_a_stored_number_is_exact_but_text_may_be_ambiguous(read):
    header = ["submit", "hours", "gpus"]
    assert read(workbook(Jobs=[header, [0, 1.125, 8]]))["gpu_hours"] == 9
    assert "--decimal" in read.refusal(workbook(Jobs=[header, [0, "1.125", 8]]))


def test_text_that_was_never_split_into_columns(read):
    assert size(read(workbook(Jobs=[["submit;hours;gpus"], ["0;1,5;2"]]))) == (1, 3, 2)


def test_refusals(read):
    assert "Save it again" in read.refusal(workbook(Jobs=JOBS)[:900])
    assert "cells" in read.refusal(workbook(Jobs=[*JOBS, *[[]] * 3000, {"XFD": 1}]))
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("jobs.csv", "submit,hours,gpus")
    assert "Unpack it" in read.refusal(archive.getvalue())
