"""Tables read the same however they were saved."""

from decimal import Decimal

import pytest

from burstlane.formats.tabular.exported_text import decode
from burstlane.formats.tabular.named_rows import read_rows
from burstlane.formats.tabular.numerals import AmbiguousNumberError, decimal_mark, plain_number
from burstlane.formats.tabular.tables import NoHeaderError, read_table
from burstlane.model.errors import InputError

CLEAN = "zone,price,count\nZürich,1234.5,2\nParis,0.25,3\n"
EUROPEAN = "zone;price;count\nZürich;1.234,5;2\nParis;0,25;3\n"
LINES = CLEAN.splitlines(keepends=True)

SAVINGS = {
    "clean": CLEAN,
    **{
        name: CLEAN.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")
    },
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "european": EUROPEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "quoted": '"zone","price","count"\n"Zürich","1,234.5","2"\n"Paris","0.25","3"',
    "title": "Price and count by zone\nExported,2025-01-01\n,,\n" + CLEAN,
    "empty rows": "\n,,\n".join(LINES) + "  \n,,\n",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "units": LINES[0] + ",(USD),-\n" + "".join(LINES[1:]),
    "total": CLEAN + "Total,,5\n",
    "footer": CLEAN + "(2 rows)\n",
    "header again": "".join([*LINES[:2], LINES[0], LINES[2]]),
    "other names": CLEAN.replace("zone,price,count", "Zone ,PRICE (USD),Count"),
    "markdown": "```\n|zone|price|count|\n|---|--:|---|\n|Zürich|1234.5|2|\n|Paris|0.25|3|\n```",
    "aligned": "zone     price  count\nZürich  1234.5      2\nParis     0.25      3\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_one_accent_or_symbol_far_into_a_file_is_read_right(encoding):
    text = "team,cost\n" + "vision,1\n" * 5000 + "Zoë,€5\n"
    assert decode(text.encode(encoding), "bill.csv") == text


@pytest.mark.parametrize("saved", SAVINGS.values(), ids=SAVINGS)
def test_every_saving_gives_the_same_rows(saved):
    data = saved if isinstance(saved, bytes) else saved.encode()
    rows = read_rows(data, "prices.csv", ["zone", "price", "count"])
    assert [(row.text("zone"), row.number("price"), row.count("count")) for row in rows] == [
        ("Zürich", Decimal("1234.5"), 2),
        ("Paris", Decimal("0.25"), 3),
    ]


def test_lines_are_numbered_as_in_the_file_and_nothing_vanishes():
    data = b'Report\n\na,b,c\n1,"two\nlines",3\n4,5\n7,8,9\nThe end'
    table = read_table(data, "t.csv", knows={"a", "b"}.__contains__)
    assert table.rows == [("1", "two\nlines", "3"), ("7", "8", "9")]
    assert (table.lines, table.misfits) == ([4, 7], [(6, 2)])
    assert table.notes == ["Set aside: 1 line above the table.", "Set aside as remarks: line 8."]


def test_a_stray_quote_does_not_swallow_rows():
    table = read_table(b'a,b,c\n1,"x,3\n4,y,6\n7,z"z,9', "t.csv")
    assert table.column(0) == ["1", "4", "7"]


def test_a_team_called_total_is_data():
    assert len(read_table(b"team,day,n\nops,2025-01-01,1\nTotal,2025-01-02,", "t.csv").rows) == 2


def test_a_file_with_no_header():
    with pytest.raises(NoHeaderError):
        read_table(b"1,x,3\n4,y,6", "t.csv")
    assert read_table(b"1,x,3\n4,y,6", "t.csv", columns="abc").rows[0] == ("1", "x", "3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("zone,cost\na,1", "no `price` column"),
        ("zone,price\na,1\nb,cheap", "line 3: in `price`, 'cheap' is not a number"),
        ("zone,price\na,1,5\nb,2", "line 2 has 3 fields"),
        ("zone;price\na;1.234", "decimal mark or a thousands mark"),
    ],
)
def test_errors_name_the_place(text, message):
    with pytest.raises(InputError, match=message):
        [row.number("price") for row in read_rows(text.encode(), "t.csv", ["zone", "price"])]


@pytest.mark.parametrize(
    "text",
    ["1,234,567.5", "1.234.567,5", "1 234 567,5", "1'234'567.5", "12,34,567.5", "1.2345675E6"],
)
def test_numbers_that_read_one_way(text):
    assert float(plain_number(text)) == 1234567.5


def test_a_number_that_reads_two_ways_needs_evidence():
    with pytest.raises(AmbiguousNumberError):
        plain_number("1,234")
    assert plain_number("1,234", decimal_mark(["1,234", "0,5"])) == "1.234"
    assert plain_number("1,234", decimal_mark(["1,234", "2.25"])) == "1234"
    assert decimal_mark(["0,5", "2.25"]) is None
