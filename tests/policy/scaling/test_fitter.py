"""The scaler's fitter, and how well its fast replay stands in for the production scaler."""

import runpy

import numpy as np
import pytest

from burstlane.policy.scaling import fitted
from scripts.fit_scaler import __main__ as command
from scripts.fit_scaler import search
from scripts.fit_scaler.replay import replay
from scripts.fit_scaler.traffic import Stretch, Traffic, read_rates


def write_series(file, rates):
    rows = "".join(f"{600 * step},{rate}\n" for step, rate in enumerate(rates))
    file.write_text(f"offset_s,requests_per_s\n{rows}")


def test_a_stretch_holds_only_its_own_days_and_a_zero_is_a_gap(tmp_path):
    write_series(tmp_path / "rates.csv", [10] * 144 + [20] * 100 + [0] * 44 + [90] * 144)
    assert set(read_rates(tmp_path, Stretch("rates.csv", 1, 1))) == {20}


def test_the_replay_counts_the_misses_of_a_jump_that_no_headroom_meets():
    def missed(height):
        rates = np.array([30.0] * 1500 + [30.0 * height] * 40 + [30.0] * 460)
        return replay(Traffic(rates, owned=10), 300, fitted.TUNING)[0]

    assert missed(1.05) == 0
    assert 0.05 < missed(4) < 0.3


def test_it_writes_a_module_of_constants_from_a_folder_of_rates(tmp_path, monkeypatch):
    write_series(tmp_path / "rates.csv", [10 + step % 7 for step in range(288)])
    monkeypatch.setitem(command.STRETCHES, "calm", [Stretch("rates.csv", 0, 2)])
    monkeypatch.setattr(search, "START_UPS_S", [300])
    monkeypatch.setattr(search, "_FIRST_DAYS", 1)
    monkeypatch.setattr(search, "_HOUR", search._DAY)
    monkeypatch.setattr(search, "_POPULATION", 4)
    output = tmp_path / "constants.py"
    command.main([f"--data={tmp_path}", "--leave-out=calm", f"--output={output}", "--rounds=1"])
    tuning = runpy.run_path(output)["TUNING"]
    assert tuning._fields == fitted.TUNING._fields
    assert tuning != search.FIRST_GUESS
    assert min(tuning) > 0


def test_missing_data_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        command.main([f"--data={tmp_path}", f"--output={tmp_path / 'constants.py'}"])
    assert "Name its folder with --data" in capsys.readouterr().err
