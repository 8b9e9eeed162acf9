"""Secrets are masked in a stream, however its reads cut it."""

import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burstlane.supervisor.attempt.masker import Masker


def masked(secrets, *chunks):
    masker = Masker(secrets)
    return b"".join([*map(masker.feed, chunks), masker.finish()])


@pytest.mark.parametrize(
    ("secrets", "text", "wanted"),
    [
        (["hunter2"], b"key=hunter2, again hunter2hunter2.", b"key=***, again ******."),
        (["user", "user:password"], b"a user:password b user", b"a *** b ***"),
        (["abcdef", "defghi"], b"<abcdefghi>", b"<***>"),
        (["hunter2"], b"hunt hunter", b"hunt hunter"),
        (["abc", ""], b"abc", b"abc"),
    ],
)
def test_wherever_the_reads_fall(secrets, text, wanted):
    for cut in range(len(text) + 1):
        assert masked(secrets, text[:cut], text[cut:]) == wanted
    assert masked(secrets, *(bytes([byte]) for byte in text)) == wanted


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.text("ab", min_size=4, max_size=7), min_size=1, max_size=3),
    st.lists(st.text("ab", max_size=9).map(str.encode), max_size=8),
)
def test_no_cutting_changes_the_result_or_lets_a_secret_through(secrets, chunks):
    result = masked(secrets, *chunks)
    assert result == masked(secrets, b"".join(chunks))
    assert not any(secret.encode() in result for secret in secrets)


def test_encoded_and_line_by_line():
    secret = 'p@ss "word"\nthe-second-line-of-a-key'
    printed = [json.dumps(secret), base64.b64encode(secret.encode()).decode()]
    printed += ["p%40ss%20%22word%22%0Athe-second-line-of-a-key", "> the-second-line-of-a-key"]
    assert masked([secret], " ".join(printed).encode()) == b'"***" *** *** > ***'


def test_only_what_could_begin_a_secret_is_held_back():
    assert Masker(["hunter2"]).feed(b"step 1 of hun") == b"step 1 of "
