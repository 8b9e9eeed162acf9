"""The deadline policy chooses between spot, on-demand and waiting."""

import dataclasses

import pytest

from burstlane.policy.spot.deadline import Situation, SpotOption, choose

H = 3600
SPOT = SpotOption("spot", "spot", 1.0)
DRY = dataclasses.replace(SPOT, refused=True)
ON_DEMAND = SpotOption("on-demand", "on-demand", 3.0)


def chosen(places, work_h=20.0, spare_h=10.0, **more):
    situation = Situation(0, work_h * H, (work_h + spare_h) * H + 720, 720, 600, **more)
    choice = choose(situation, places)
    assert choice.reason.endswith(".")
    return choice.place and choice.place.name


@pytest.mark.parametrize(
    ("places", "situation", "want"),
    [
        ([SPOT, ON_DEMAND], {}, "spot"),
        ([DRY, ON_DEMAND], {"spare_h": 40}, None),
        ([DRY, ON_DEMAND], {"spare_h": 0.16}, "on-demand"),
        ([SPOT, ON_DEMAND], {"spare_h": 0.16}, "on-demand"),
        ([SPOT, ON_DEMAND], {"spare_h": -5}, "on-demand"),
        ([SpotOption("spot", "spot", 3.0), ON_DEMAND], {}, "on-demand"),
        ([SPOT], {"spare_h": 0}, "spot"),
        ([DRY], {}, None),
        # Work that an interruption would undo needs that much more to spare.
        ([SPOT, ON_DEMAND], {"work_h": 0.2, "spare_h": 0.3}, "spot"),
        ([SPOT, ON_DEMAND], {"work_h": 0.2, "spare_h": 0.3, "at_risk_s": 720}, None),
        ([SPOT, ON_DEMAND], {"spare_h": 0.3, "unsaved_s": H, "running": "spot"}, "on-demand"),
        # Once it is too late for on-demand to help, a restart only makes things worse.
        ([SPOT, ON_DEMAND], {"spare_h": -0.1, "running": "spot"}, "spot"),
        ([SPOT, ON_DEMAND], {"running": "on-demand"}, "spot"),
        ([SPOT, ON_DEMAND], {"running": "on-demand", "movable": False}, "on-demand"),
        ([SPOT, ON_DEMAND], {"running": "on-demand", "work_h": 0.05}, "on-demand"),
        # Seconds and weeks.
        ([SPOT, ON_DEMAND], {"work_h": 0.003, "spare_h": 0.3}, "spot"),
        ([SPOT, ON_DEMAND], {"work_h": 400, "spare_h": 80}, "spot"),
        ([DRY, ON_DEMAND], {"work_h": 100, "spare_h": 8000}, None),
    ],
)
def test_choices(places, situation, want):
    assert chosen(places, **situation) == want


@pytest.mark.parametrize(("egress", "want"), [(0.1, "far"), (11, "spot")])
def test_moves_to_a_cheaper_zone_only_if_that_repays_the_egress(egress, want):
    far = SpotOption("far", "spot", 0.5, egress, region="far")
    assert chosen([SPOT, far, ON_DEMAND], running="spot") == want


def test_never_moves_to_a_zone_that_is_no_cheaper():
    assert chosen([SpotOption("twin", "spot", 1.0), SPOT, ON_DEMAND], running="spot") == "spot"
