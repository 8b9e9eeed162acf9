"""The spot fitter needs only a folder of traces, and says what it leaves out."""

import itertools
import json
import random
import runpy
from pathlib import Path

import pytest

from burstlane.policy.spot import fitted
from scripts.fit_spot import scoring, search
from scripts.fit_spot.__main__ import main
from scripts.fit_spot.traces import read_families
from tests.support.parts import shared

TICK_S = 600


def write_family(folder, hours_by_zone, **meta):
    rng, rows = random.Random(folder.name), ["zone,start_s,end_s,available"]
    for zone, hours in hours_by_zone.items():
        edges = [0, *sorted(rng.sample(range(1, hours * 6), hours // 8)), hours * 6]
        for spell, (first, last) in enumerate(itertools.pairwise(edges)):
            rows.append(f"{zone},{first * TICK_S},{last * TICK_S},{spell % 2}")
    folder.mkdir()
    (folder / "availability.csv").write_text("\n".join(rows))
    (folder / "meta.json").write_text(json.dumps({"tick_s": TICK_S} | meta))


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "CASES_A_BATCH", 1)
    write_family(tmp_path / "east", {"east-1a": 190, "east-1b": 190, "east-1c": 20})
    write_family(tmp_path / "east-again", {"east-1a": 190}, variant_of="east")
    write_family(tmp_path / "west", {"west-1a": 190})
    return tmp_path


def test_a_fit_writes_numbers_of_the_shipped_shape_and_names_what_it_left_out(data, capsys):
    main(["--data", str(data), "--batches", "1", "--output", str(data / "fitted.py")])
    written = runpy.run_path(str(data / "fitted.py"))
    assert len(written["TRANSITIONS"]) == len(fitted.TRANSITIONS)
    assert all(abs(sum(row.values()) - 10_000) < 20 for row in written["TRANSITIONS"])
    for name in ("ONE_ZONE", "SEVERAL_ZONES"):
        assert list(map(len, written[name])) == list(map(len, getattr(fitted, name)))
    assert capsys.readouterr().out.splitlines()[:3] == [
        "Left out of the fit: east, east-1c: it covers under 180 h.",
        "Left out of the fit: east-again: it is another form of east.",
        "Left out of the fit: west, for several zones only: a job can't move within it.",
    ]


def test_each_family_is_scored_left_out_and_the_shipped_numbers_stay(data, capsys):
    before = fitted.ONE_ZONE, fitted.TRANSITIONS, Path(fitted.__file__).read_bytes()
    main(["--data", str(data), "--batches", "1", "--windows", "1", "--leave-out"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[0] for row in rows] == ["east", "west"]
    for _, uniform_progress, policy, optimum, _ in rows:
        assert (
            48 * scoring.SPOT_PRICE < float(optimum) <= min(map(float, (uniform_progress, policy)))
        )
    assert before == (fitted.ONE_ZONE, fitted.TRANSITIONS, Path(fitted.__file__).read_bytes())


def test_a_folder_with_no_trace_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--data", str(tmp_path)])
    assert "has no trace to fit to" in capsys.readouterr().err


def test_its_scores_are_those_of_the_reference_evaluator(tmp_path, capsys):
    name = "aws-2023-08-v100x4"
    (tmp_path / name).symlink_to(shared(f"data/spot/{name}"))
    (family,), _ = read_families(tmp_path)
    flags = ["--family", name, "--starts", "1", "--policy", "benchmarks.spot_policy:factory"]
    runpy.run_path(str(shared("tools/spot_reference.py")))["main"](["single", "--json", *flags])
    theirs = json.loads(capsys.readouterr().out)[name]
    expected = [theirs[policy]["usd"] for policy in ("up", "policy", "optimum")]
    assert list(scoring.score(family, 1)) == pytest.approx(expected)
