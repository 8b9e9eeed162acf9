import pytest

from tests.compatibility.pinning import SECTIONS, breaks, pinned
from tests.support.checkpoints import require

_MARKS = {"trainers": pytest.mark.torch}


@pytest.mark.parametrize(
    "section", [pytest.param(name, marks=_MARKS.get(name, ())) for name in SECTIONS]
)
def test_what_was_public_still_is_and_what_is_new_is_pinned(section):
    if section == "trainers":
        require("lightning", "transformers")
    before, now = pinned(section), dict(SECTIONS[section]())

    assert breaks(before, now) == []
    assert sorted(now.items() - before.items()) == [], "if these are meant to last, `make pin`"


@pytest.mark.parametrize(
    ("now", "found"),
    [
        ({"ps": False}, ["ps --all is gone"]),
        ({"ps": False, "ps --all": True}, ["ps --all has become required"]),
        ({"ps": False, "ps --all": False, "ps --team": True}, ["ps --team has become required"]),
        ({"ps": False, "ps --all": False, "ps --team": False, "top": False, "top -n": True}, []),
    ],
)
def test_a_break_is_told_from_an_addition(now, found):
    assert breaks({"ps": False, "ps --all": False}, now) == found
