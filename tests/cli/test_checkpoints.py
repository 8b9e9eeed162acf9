"""These tests cover `burstlane checkpoints`."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from burstlane.cli.main import main
from burstlane.storage.backends.folder import FolderStore
from tests.support.checkpoints import MB, flip_a_bit, newest_only, noise, save


def state(step):
    tied = np.arange(6, dtype=np.float32).reshape(2, 3) * step
    model = {"in.weight": tied, "out.weight": tied, "out.bias": np.array([1, 2], ">i8")}
    return {
        "model": model,
        "more": [noise(MB + 1, step), np.empty((0, 2)), np.array(True)],
        "lr": 0.5,
    }


@pytest.fixture
def location(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in (1, 2):
        save(tmp_path / "run", step, state(step))
    return tmp_path / "run"


def run(capsys, *words):
    code = main(["checkpoints", *map(str, words), "--json"])
    return code, json.loads(capsys.readouterr().out)


def test_ls_and_verify_report_and_write_nothing(location, capsys):
    before = FolderStore(location).list()
    code, rows = run(capsys, "ls", "run")
    assert (code, [(row["step"], row["ranks"]) for row in rows]) == (0, [(2, 1), (1, 1)])
    assert MB < rows[0]["bytes"] < 1.1 * MB
    assert main(["checkpoints", "verify", f"file://{location}"]) == 0
    header, *lines = (line.split() for line in capsys.readouterr().out.splitlines())
    assert [(line[0], line[-1]) for line in [header, *lines]] == [
        ("STEP", "CHECK"),
        ("2", "ok"),
        ("1", "ok"),
    ]
    assert FolderStore(location).list() == before


@pytest.mark.parametrize("what", [".pack", ".json", "log"])
def test_damage_fails_verify_and_export_and_leaves_no_file(location, capsys, what):
    flip_a_bit(max((location / "log").iterdir()) if what == "log" else newest_only(location, what))
    code, rows = run(capsys, "verify", location)
    assert (code, [row["ok"] for row in rows]) == (1, [False, True])
    assert "checksum" in rows[0]["problem"]
    assert main(["checkpoints", "ls", "run"]) == 0
    capsys.readouterr()
    code, reply = run(capsys, "export", location, "out")
    assert (code, "--step" in reply["error"]) == (1, True)
    assert list(location.parent.iterdir()) == [location]
    assert run(capsys, "export", location, "--step", 1)[1]["path"] == "step-1.safetensors"


def test_export_is_read_by_safetensors(location, capsys):
    assert run(capsys, "export", location, "all")[1]["tensors"] == 6
    expected = {f"model.{name}": array for name, array in state(2)["model"].items()}
    expected |= {f"more.{index}": array for index, array in enumerate(state(2)["more"])}
    np.testing.assert_equal(load_file("all"), expected)
    with safe_open("all", "numpy") as file:
        assert file.metadata()["step"] == "2"
        assert ["lr", 0.5] in json.loads(file.metadata()["burstlane.state"])["value"]
    run(capsys, "export", location, "all", "--key", "model.out", "--force")
    assert sorted(load_file("all")) == ["bias", "weight"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("export run --key modle", "Did you mean `model`"),
        ("export run --step 7", "Steps kept: 2, 1"),
        ("export run --rank 1", "no rank 1"),
        ("export run taken", "--force"),
        ("export run no/folder", "no folder"),
        ("export text", "can't hold"),
        ("verify .", "no checkpoints"),
        ("ls ./typo", "no folder"),
        ("ls typo", "no folder"),
    ],
)
def test_bad_requests_are_explained(location, capsys, words, complaint):
    (location.parent / "taken").write_text("mine")
    save("text", 1, np.array(["a"]))
    code, reply = run(capsys, *words.split())
    assert code == 2
    assert complaint in reply["error"]
    assert (location.parent / "taken").read_text() == "mine"
