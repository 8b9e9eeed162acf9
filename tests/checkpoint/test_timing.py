"""When saves happen: by the arithmetic, and on SIGTERM."""

import json
import multiprocessing
import signal
import threading
import time

import pytest

from burstlane.checkpoint import Checkpointer, Interrupted
from burstlane.checkpoint.job.schedule import Schedule
from burstlane.economics.interruptions import best_interval
from burstlane.model.errors import InputError
from burstlane.storage.backends.folder import FolderStore
from tests.support.checkpoints import MB, noise, restore, steps


@pytest.mark.parametrize(
    ("gang_rate", "stall_s", "upload_s", "minutes"),
    [
        (0.06, 90, 1, 53.777),
        (0.06, 1, 1, 5.762),
        (64 * 0.06, 90, 1, 5.885),
        (0.06, 1, 600, 10),
        (0, 1, 1, 60),
    ],
)
def test_auto_measures_first_and_then_follows_the_arithmetic(gang_rate, stall_s, upload_s, minutes):
    schedule = Schedule("auto", gang_rate, None, now=0)
    assert schedule.due(0)
    schedule.caught_up(100)
    schedule.measured(stall_s, upload_s)
    assert not schedule.due(100 + 60 * minutes - 0.1)
    assert schedule.due(100 + 60 * minutes + 0.1)


def test_one_slow_save_does_not_move_the_interval():
    schedule = Schedule("auto", 0.06, None, now=0)
    for stall_s in (1, 1, 50):
        schedule.measured(stall_s, 1)
    assert schedule.interval_s == best_interval(0.06, 1)


def test_fixed_and_absent_intervals():
    fixed, never = Schedule(60.0, 0.06, None, now=0), Schedule("none", 0.06, None, now=0)
    for schedule in (fixed, never):
        schedule.measured(1, 1)
    assert [fixed.due(59), fixed.due(60), never.due(1e9)] == [False, True, False]


@pytest.mark.parametrize(("step_s", "warned"), [(5, False), (15, True)])
def test_it_warns_once_if_a_step_and_a_save_outlast_the_notice(step_s, warned):
    schedule = Schedule("auto", 0.06, 30, now=0)
    schedule.due(0)
    schedule.due(step_s)
    assert schedule.notice_warning() is None
    schedule.measured(2, 18)
    assert ("can't fit in the 30s notice" in (schedule.notice_warning() or "")) == warned
    assert schedule.notice_warning() is None


def test_the_supervisors_settings_are_used_and_progress_is_reported(tmp_path, monkeypatch, caplog):
    settings = {
        "CHECKPOINT_URL": tmp_path / "durable",
        "CHECKPOINT_DIR": tmp_path / "scratch",
        "CHECKPOINT_INTERVAL": "auto",
        "INTERRUPTION_RATE": 1e-9,
        "NODES": 4,
        "NOTICE_S": 0,
        "PROGRESS_FILE": tmp_path / "progress",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"BURSTLANE_{name}", str(value))
    with Checkpointer(total_steps=50) as checkpoints:
        assert checkpoints.maybe_save(7, lambda: noise(MB))
        checkpoints.wait()
        assert not checkpoints.maybe_save(8, pytest.fail)
    report = json.loads((tmp_path / "progress").read_text())
    assert list(report) == ["step", "stall_s", "upload_s", "bytes", "interval_s", "total_steps"]
    assert (report["step"], report["total_steps"]) == (7, 50)
    assert MB < report["bytes"] < 1.1 * MB
    assert (
        best_interval(4e-9, 1e-6) < report["interval_s"] <= best_interval(4e-9, report["stall_s"])
    )
    assert "can't fit" in caplog.text
    assert steps(tmp_path / "durable") == [7]
    monkeypatch.delenv("BURSTLANE_CHECKPOINT_URL")
    assert Checkpointer().location == str(tmp_path / "scratch")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"location": None}, "nowhere to keep"),
        ({"location": __file__}, "is a file"),
        ({"keep": 0}, "keep is 0"),
        ({"interval": "often"}, "`auto`, `none` or a duration"),
        ({"interval": -1}, "out of range"),
        ({"interruption_rate": float("nan")}, "per node-hour"),
        ({"total_steps": 1.5}, "total_steps"),
    ],
)
def test_bad_settings_are_refused(tmp_path, options, complaint):
    with pytest.raises(InputError, match=complaint):
        Checkpointer(**{"location": tmp_path, **options})


def test_ranks_with_no_process_group_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(InputError, match="init_process_group"):
        Checkpointer(tmp_path).restore()
    assert Checkpointer(tmp_path, distributed=False).restore() is None


def test_the_loop_runs_on_during_an_upload_and_no_save_overtakes_it(tmp_path, monkeypatch):
    release, real_put = threading.Event(), FolderStore.put_parts
    monkeypatch.setattr(
        FolderStore, "put_parts", lambda *args: release.wait(60) and real_put(*args)
    )
    with Checkpointer(tmp_path, interval=0) as checkpoints:
        assert [checkpoints.maybe_save(step, step) for step in (1, 2, 3)] == [True, False, False]
        assert steps(tmp_path) == []
        release.set()
        checkpoints.wait()
        assert checkpoints.maybe_save(4, 4)
    assert steps(tmp_path) == [4, 1]


@pytest.mark.parametrize("method", ["save", "maybe_save"])
def test_sigterm_saves_at_once_and_exits_with_143(tmp_path, method):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Interrupted) as stopped, Checkpointer(tmp_path, interval="none") as saver:
        for step in range(30):
            if step == 17:
                signal.raise_signal(signal.SIGTERM)
            getattr(saver, method)(step, {"step": step})
    assert (stopped.value.code, stopped.value.step) == (143, 17)
    assert restore(tmp_path).state == {"step": 17}
    assert signal.getsignal(signal.SIGTERM) == before


def test_the_scripts_own_handler_runs_but_cannot_exit_before_the_save(tmp_path):
    calls = []

    def handler(*_):
        calls.append(1)
        raise SystemExit(0)

    before = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(Interrupted), Checkpointer(tmp_path, interval="none") as checkpoints:
            signal.raise_signal(signal.SIGTERM)
            checkpoints.maybe_save(1, 1)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (calls, steps(tmp_path)) == ([1], [1])


def test_a_stop_after_the_last_save_is_not_swallowed(tmp_path):
    with pytest.raises(Interrupted), Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, 1)
        checkpoints.request_stop()
    assert steps(tmp_path) == [1]


def test_a_forked_child_can_still_be_terminated(tmp_path):
    context = multiprocessing.get_context("fork")
    started = context.Event()

    def idle():
        started.set()
        for _ in range(600):
            time.sleep(0.1)

    with Checkpointer(tmp_path):
        child = context.Process(target=idle)
        child.start()
        started.wait(60)
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM
