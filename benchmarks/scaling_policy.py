"""The production scaler on recorded request rates, beside tuned HPA and queue rules.

    python benchmarks/scaling_policy.py            # the stored cases
    python benchmarks/scaling_policy.py --varied   # also other seeds and time shifts
    python benchmarks/scaling_policy.py --sudden   # also spikes that rise in 30 s
    python benchmarks/scaling_policy.py --trace spiky --constants FILE   # a fit that left it out

The evaluator is `tools/scaling_reference.py` in the public data beside the checkout, and can be
called directly with `--policy benchmarks/scaling_policy.py:factory`.
"""

import argparse
import importlib
import json
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from burstlane.policy.scaling import fitted
from burstlane.policy.scaling.scaler import scale
from burstlane.policy.scaling.terms import Memory, Rules, Signals

SHARED = Path(os.environ.get("BURSTLANE_SHARED", Path(__file__).resolve().parents[2] / "shared"))
# These are shifts in hours, each with a seed of its own, counted from 1.
SHIFTS_H = (3, 8, 13, 19, 24, 48, 168, 0, 2, 6, 10, 15, 17, 22)
MAIN = ("spiky", "calm")
# A sudden spike multiplies the traffic by this much. It comes twice a day, at random moments.
SUDDEN_HEIGHTS, SUDDEN_RISE_S, SUDDEN_LASTS_S, SUDDEN_EVERY_S = (1.5, 2.0), 30, 600, 43_200


def factory(service: dict[str, Any]) -> Callable[[dict[str, Any]], int]:
    rules = Rules(
        min=service["owned"],
        max=service["max_replicas"],
        start_s=service["cold_start_s"],
        concurrency=service["concurrency"],
        p95_s=service["slo_s"],
        goal=service["slo_goal"],
    )
    memory = Memory()

    def step(seen: dict[str, Any]) -> int:
        nonlocal memory
        signals = Signals(
            ready=seen["ready"],
            starting=seen["starting"],
            arrival_rps=seen["arrival_rps"],
            in_flight=seen["in_flight"],
            queue=seen["queue"],
            p95_s=seen["p95_s"],
            gpu_util=seen["gpu_util"],
            service_s=service["service_s"],
        )
        advice = scale(rules, memory, signals, seen["time_s"])
        memory = advice.memory
        return advice.replicas

    return step


def evaluate(
    reference: Any, traces: tuple[str, ...], seed: int = 0, shift_h: float = 0, height: float = 1
) -> dict[str, Any]:
    """Return the evaluator's report. Its baselines are tuned again for any changed traffic."""
    stored, rows = json.loads(reference.STORE.read_text()), []
    for trace in traces:
        rates, owned = reference.load_trace(trace, seed, shift_h)
        rates = with_sudden_spikes(rates, height, reference.TICK_S)
        for cold_start_s in reference.COLD_STARTS_S:
            case = reference.Case(trace, cold_start_s, rates, owned)
            baselines = stored[case.name]
            if seed or shift_h or height != 1:
                baselines = reference.measure_baselines(case, baselines)
            rows.append(reference.evaluate(case, baselines, factory))
    return {"cases": rows, "summary": reference.summarise(rows)}


def with_sudden_spikes(rates: list[float], height: float, tick_s: int) -> list[float]:
    times, factor = np.arange(len(rates)) * tick_s, np.ones(len(rates))
    shape = np.cumsum([0, SUDDEN_RISE_S, SUDDEN_LASTS_S, SUDDEN_RISE_S])
    for start in np.random.RandomState(0).uniform(0, times[-1], times[-1] // SUDDEN_EVERY_S):
        factor = np.maximum(factor, np.interp(times, start + shape, [1, height, height, 1]))
    return list(map(float, rates * factor))


def show(title: str, report: dict[str, Any], *, cases: bool) -> None:
    for case in report["cases"] if cases else ():
        print(
            f"{case['case']:<12} {case['inside_slo']:7.2%} inside the SLO, "
            f"{case['burst_gpu_hours']:5,.0f} burst GPU-hours against "
            f"{case['best_reactive_gpu_hours']:5,.0f}: {case['cost_ratio']:.3f}"
        )
    summary = report["summary"]
    print(
        f"{title}: at least {summary['min_inside_slo']:.2%} inside the SLO; cost ratio "
        f"{summary['mean_cost_ratio']:.3f} on average, {summary['max_cost_ratio']:.3f} at most, "
        f"{summary['mean_cost_ratio_hindsight']:.3f} against rules tuned with hindsight",
        flush=True,
    )


def load_evaluator() -> Any:
    if not (SHARED / "tools/scaling_reference.py").exists():
        sys.exit(f"The evaluator is not in {SHARED}/tools. Set BURSTLANE_SHARED to its folder.")
    sys.dont_write_bytecode = True
    sys.path.append(str(SHARED / "tools"))
    return importlib.import_module("scaling_reference")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--varied", action="store_true", help="other seeds and shifts too")
    parser.add_argument("--sudden", action="store_true", help="spikes that rise in 30 s too")
    parser.add_argument("--trace", choices=(*MAIN, "one-day"), help="only this one")
    parser.add_argument("--constants", help="a module that `scripts.fit_scaler` wrote")
    args = parser.parse_args()
    reference = load_evaluator()
    if args.constants:
        fitted.TUNING = runpy.run_path(args.constants)["TUNING"]
    for traces in [(args.trace,)] if args.trace else [MAIN, ("one-day",)]:
        title = " and ".join(traces)
        show(title, evaluate(reference, traces), cases=True)
        for seed, shift_h in enumerate(SHIFTS_H, 1) if args.varied else ():
            report = evaluate(reference, traces, seed, shift_h)
            show(f"{title}, seed {seed}, shifted {shift_h} h", report, cases=False)
    for height in SUDDEN_HEIGHTS if args.sudden else ():
        report = evaluate(reference, ("calm",), height=height)
        show(f"calm, with sudden spikes to {height:g} times the rate", report, cases=True)


if __name__ == "__main__":
    main()
