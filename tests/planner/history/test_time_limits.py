"""A history's names, users and time limits are read, and never make it unreadable."""

import numpy as np
import pytest

from burstlane.planner.history import read_history
from tests.support.parts import shared

HOUR = 3600
SACCT = "JobID|User|JobName|Submit|Start|End|ElapsedRaw|AllocTRES|{}\n"
SACCT += (
    "1|ada|train|2025-01-01T00:00:00|2025-01-01T00:00:00|2025-01-01T01:00:00|3600|gres/gpu=1|{}"
)
TABLE = "user,name,submit,duration_s,gpus,{}\nada,train,2025-01-01 00:00,3600,1,{}"


def read(tmp_path, text):
    (tmp_path / "history").write_text(text)
    return read_history([tmp_path / "history"])


@pytest.mark.parametrize(
    ("form", "column", "cell", "hours"),
    [
        (SACCT, "Timelimit", "1-02:00:00", 26),
        (SACCT, "Timelimit", "02:00:00", 2),
        (SACCT, "TimelimitRaw", "120", 2),
        (SACCT, "Timelimit", "UNLIMITED", np.nan),
        (SACCT, "Timelimit", "Partition_Limit", np.nan),
        (SACCT, "TimelimitRaw", "4294967295", np.nan),
        (TABLE, "time_limit_min", "90", 1.5),
        (TABLE, "Requested walltime (h)", "4", 4),
        (TABLE, "time_limit", "7200", 2),
        (TABLE, "time_limit", "2:00", np.nan),
        (TABLE, "time_limit", "-1", np.nan),
    ],
)
def test_a_limit_is_read_in_its_own_unit(form, column, cell, hours, tmp_path):
    jobs = read(tmp_path, form.format(column, cell)).jobs
    assert (jobs.user[0], jobs.name[0], jobs.duration[0]) == ("ada", "train", HOUR)
    assert jobs.time_limit[0] == pytest.approx(hours * HOUR, nan_ok=True)


def test_limits_that_jobs_ran_far_past_are_not_believed(tmp_path):
    history = read(tmp_path, TABLE.format("time_limit", "120"))
    assert np.isnan(history.jobs.time_limit).all()
    assert "the limits are not used" in " ".join(history.notes)


def test_sacct_s_json_has_all_three():
    jobs = read_history([shared("data/exports/sacct-sarc-22.05.json")]).jobs
    assert all(jobs.name) and all(jobs.user)
    assert jobs.time_limit.tolist() == [48 * HOUR]
