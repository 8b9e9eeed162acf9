"""A comma inside a number is told from the comma between two entries of a mapping."""

import pytest

from burstlane.model.yaml.tree import read_trees


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("{a: £5,000, b: 2}", {"a": "£5,000", "b": "2"}),
        ("{a: $1,250,000.50}", {"a": "$1,250,000.50"}),
        ("{a: 5, 100}", {"a": "5", "100": None}),
        ("{a: '5',100}", {"a": "5", "100": None}),
        ("{a: 5,100: x}", {"a": "5", "100": "x"}),
        ("a: 5\n100:", {"a": "5", "100": None}),
    ],
)
def test_thousands_are_rejoined_only_when_nothing_else_can_be_meant(text, data):
    assert [tree.data for tree in read_trees(text, "c.yaml")] == [data]
