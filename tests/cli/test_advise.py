"""These tests cover `burstlane advise`."""

import json

import pytest

from burstlane.cli.main import main

USUAL = "--interruption-rate 0.06 --checkpoint-time 90s"


@pytest.fixture
def advise(capsys):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def run(flags):
        assert main(["advise", *flags.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=refuse)

    return run


@pytest.mark.parametrize(
    ("flags", "minutes", "factor"),
    [
        ("--interval 2m", 2, 1.75307),
        ("--interval 30m", 30, 1.06671),
        ("", 53.777, 1.05683),
        ("--restart-time 5m", 53.777, 1.06213),
        ("--checkpoint-time 1s", 5.762, 1.00580),
        ("--restart-time 5m --nodes 8", 18.378, 1.22021),
        ("--restart-time 5m --nodes 64", 5.885, 2.20925),
    ],
)
def test_reproduces_the_design_table(advise, flags, minutes, factor):
    answer = advise(f"{USUAL} {flags}")
    assert round(answer["interval_s"] / 60, 3) == minutes
    assert round(answer["overhead_factor"], 5) == factor


def test_odds_crossover_and_money(advise):
    answer = advise(f"{USUAL} --spot-discount 40% --duration 10h --on-demand-price 3")
    assert round(answer["p_interrupted"], 3) == 0.451
    assert round(answer["crossover_duty_cycle"], 3) == 0.647
    costs = [market["expected_cost"] for market in answer["markets"]]
    assert costs == ["30.00", "19.02", "24.66", "12.30"]


def test_size_and_speed_stand_for_the_checkpoint_time(advise):
    answer = advise("--interruption-rate 0.06 --state-size 45GB --write-speed 500MB/s")
    assert answer["interval_s"] == advise(USUAL)["interval_s"]
    assert answer["bytes_written_per_hour"] == pytest.approx(45e9 * 60 / 53.777 / 1.05683, rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "Use spot and checkpoint every 53m47s: it saves 37%"),
        ("--nodes 64 --restart-time 5m", "Use on-demand: after interruptions, spot costs 133%"),
        ("--interval 2m", "With a checkpoint every 53m47s, spot would save 37%"),
        ("--duration 10m", "without checkpoints"),
        ("--spot-discount 0.8", "Reserving never wins"),
        ("--interruption-rate 0", "saves 40%"),
        ("--interruption-rate 60 --nodes 100000 --restart-time 300d", "hardly ever finish"),
    ],
)
def test_the_verdict_is_in_both_outputs(advise, capsys, flags, words):
    assert words in advise(f"{USUAL} {flags}")["verdict"]
    assert main(["advise", *f"{USUAL} {flags} --state-size 1GB --on-demand-price 3".split()]) == 0
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--checkpoint-time 90s", "--interruption-rate"),
        ("--interruption-rate 0.06", "--checkpoint-time"),
        ("--interruption-rate 0.06 --state-size 0 --write-speed 1GB/s", "--state-size"),
        ("--interruption-rate 0.06 --state-size 9PB --write-speed 1B/s", "--write-speed"),
        (f"{USUAL} --write-speed 1GB/s", "not both"),
        *((f"{USUAL} --interruption-rate={bad}", "rate") for bad in ("-1", "nan", "inf", "often")),
        *((f"{USUAL} --nodes={bad}", "--nodes") for bad in ("0", "1.5", "1e9")),
        *((f"{USUAL} --spot-discount={bad}", "--spot-discount") for bad in ("1", "40", "-0.1")),
        (f"{USUAL} --checkpoint-time 0s", "--checkpoint-time"),
        (f"{USUAL} --duration 0", "--duration"),
        (f"{USUAL} --restart-time soon", "--restart-time"),
    ],
)
def test_nonsense_is_refused_by_name(capsys, flags, named):
    assert main(["advise", *flags.split()]) == 2
    assert named in capsys.readouterr().err
