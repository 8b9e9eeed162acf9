"""The fitter of the constants for `delay_cost` replays the production policy with each of them."""

from argparse import Namespace

from benchmarks.fit_delay import report, score_grid
from tests.support.policy import HOUR


def test_a_history_that_is_left_out_has_no_say_in_its_constants(capsys):
    scores = {(1,): {"a": 0.1, "b": 0.9, "c": 0.9}, (2,): {"a": 0.5, "b": 0.8, "c": 0.8}}
    report({"WEIGHT": (1, 2)}, scores, ["a", "b", "c"])
    lines = capsys.readouterr().out
    assert "a left out: the others choose (2,), with which it costs 0.500." in lines
    assert "b left out: the others choose (1,), with which it costs 0.900." in lines
    assert "Fitted on all: {'WEIGHT': 1}" in lines


def test_the_constants_reach_the_policy():
    # Home is one node, which comes free half an hour after the second job is submitted.
    times = ((0, 1), (0.5, 1), (100, 1))
    jobs = [
        {"submit": at * HOUR, "duration": hours * HOUR, "gpus": 8, "estimate": hours * HOUR}
        for at, hours in times
    ]
    grid, options = {"HALF_SAVING_GPUS": (1, 10**6)}, Namespace(delay_cost=1, load=0.7)
    scores = score_grid({"history": jobs}, ["estimated"], grid, options)
    assert scores[1,]["history"] < 0.1 < 0.99 < scores[10**6,]["history"]
