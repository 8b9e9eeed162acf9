"""Gives a plan as JSON. docs/tasks/plan/planner.md defines the keys."""

import math
from dataclasses import asdict
from typing import Any

from burstlane.model.money import MICROS, decimal_string
from burstlane.planner.capacity_plan import CapacityPlan
from burstlane.planner.confidence import Score
from burstlane.planner.history import summarise
from burstlane.planner.options import OptionResult
from burstlane.planner.report import answer, tables


def as_json(plan: CapacityPlan) -> dict[str, Any]:
    """Return the document that `burstlane plan --json` prints."""
    search, by_mean = plan.search, plan.at_home_by_mean
    return {
        "history": summarise(plan.history),
        "verdict": _verdict(plan.should_burst),
        "answer": [answer.headline(plan), *answer.reasons(plan)],
        "currency": search.given.currency,
        "recommended": plan.recommended.option.name,
        "compared_with": plan.at_home.option.name,
        "saving": round(plan.saving, 4),
        "compared_by_mean_wait": by_mean and _result(plan, by_mean),
        "delay_cost": _price(plan.delay_cost if plan.should_burst else None),
        "duty_cycle": asdict(answer.duty_cycle(plan)),
        "floors": {
            "rule_70": math.floor(search.curve.level_held(0.7)),
            "on_demand": plan.floor(spot=False).option.owned,
            "spot": plan.floor(spot=True).option.owned,
            "least": search.least_floor,
            "break_even_on_demand": round(search.rates(spot=False).break_even, 4),
            "break_even_spot": round(search.rates(spot=True).break_even, 4),
        },
        "options": [_result(plan, result) for result in plan.results],
        "waits": [
            {"max_wait_s": result.option.max_wait_s, **_result(plan, result)}
            for result in plan.fixed_waits
        ],
        "delay_costs": [_result(plan, result) for result in tables.priced_waits(plan)],
        "hold_out": _score(plan.hold_out),
        "sensitivities": [
            {"scenario": case.scenario, "market": "spot" if case.spot else "on-demand"}
            | _score(case.score)
            for case in plan.sensitivities
        ],
        "by": search.given.by,
        "groups": [
            {
                "name": assessment.name,
                "verdict": _verdict(should_burst),
                "reason": reason,
                "gpu_hours": round(assessment.gpu_hours, 3),
                "peak_gpus": assessment.peak_gpus,
                "checks": [asdict(check) for check in assessment.checks],
                "profile": asdict(group.profile),
            }
            for assessment, group in zip(search.assessments, search.work.groups, strict=True)
            for should_burst, reason in [answer.group_verdict(plan, assessment)]
        ],
        "assumptions": search.given.listing(),
        "questions": [{"question": text, "flag": flag} for text, flag in answer.questions(plan)],
        "caveats": list(answer.caveats(plan)),
    }


def _result(plan: CapacityPlan, result: OptionResult) -> dict[str, Any]:
    """Return one option's figures, as an entry of `options`, `waits` or `delay_costs`."""
    outcome = result.outcome
    is_priced = result.option.name.startswith("floor-") and result.option.max_wait_s is None
    stated_price = plan.search.given.profile.delay_cost if is_priced else None
    figures = {
        "name": result.option.name,
        "label": result.option.label,
        "owned_gpus": result.option.owned,
        "what_if": result.option.what_if,
        "delay_cost": _price(stated_price or result.option.delay_cost),
        "cost_per_month": _money(result.cost),
        "owned_cost_per_month": _money(result.owned_cost),
        "burst_cost_per_month": _money(result.burst_cost),
        "egress_per_month": _money(outcome.egress / result.months),
        "cost_per_gpu_hour": _money(result.unit_cost, 4),
        "wait_p50_s": round(outcome.wait_p50_s, 1),
        "wait_p95_s": round(outcome.wait_p95_s, 1),
        "wait_mean_s": round(outcome.wait_mean_s, 1),
        "delay": round(outcome.delay, 4),
        "waits_by_size": [
            {key: round(value, 4) for key, value in asdict(size).items()}
            for size in outcome.waits_by_size
        ],
        "interruptions": outcome.interruptions,
        "lost_gpu_hours": round(outcome.lost_gpu_hours, 3),
        "rented_gpu_hours": round(outcome.rented_gpu_hours, 3),
        "peak_rented_gpus": outcome.peak_rented_gpus,
        "unfinished_jobs": outcome.unfinished_jobs,
    }
    if (per_million := tables.gpu_hours_per_million_requests(plan)) is not None:
        figures["cost_per_million_requests"] = _money(result.unit_cost * per_million, 4)
    return figures


def _score(score: Score) -> dict[str, Any]:
    return {
        "floor": score.floor,
        "cost_per_month": _money(score.cost),
        "best_floor": score.best_floor,
        "best_cost_per_month": _money(score.best_cost),
        "regret": round(score.regret, 4),
        "saving": round(score.saving, 4),
    }


def _verdict(should_burst: bool) -> str:
    return "burst" if should_burst else "do-not-burst"


def _price(amount: float | None) -> str | None:
    return None if amount is None else _money(amount, 4)


def _money(amount: float, digits: int = 2) -> str:
    return decimal_string(round(amount, digits) * MICROS)
