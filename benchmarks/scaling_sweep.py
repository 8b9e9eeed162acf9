"""Counts the cases in which the scaler misses its goal, over many shifts of each whole trace.

    python -m benchmarks.scaling_sweep

It uses the fitter's replay of the production forecast, which takes seconds with Numba
(`pip install -e '.[fit]'`), and the traffic of the evaluator that `scaling_policy.py` names.
"""

import numpy as np

from benchmarks.scaling_policy import load_evaluator
from burstlane.policy.scaling.fitted import TUNING
from scripts.fit_scaler.replay import GOAL, replay
from scripts.fit_scaler.traffic import Traffic

SHIFTS, FIRST_SEED = 48, 100


def main():
    evaluator = load_evaluator()
    for trace, (_, days) in evaluator.TRACES.items():
        cases = []
        for number in range(SHIFTS):
            shift_h = number * days * 24 / SHIFTS
            rates, owned = evaluator.load_trace(trace, FIRST_SEED + number, shift_h)
            for start_s in evaluator.COLD_STARTS_S:
                late, _ = replay(Traffic(np.array(rates), owned), start_s, TUNING)
                cases.append((1 - late, shift_h))
        missed = [shift_h for inside, shift_h in cases if inside < GOAL]
        print(f"{trace}: at least {min(cases)[0]:.2%} inside the SLO.", end=" ")
        print(f"{len(missed)} of {len(cases)} cases miss, at these shifts in hours: {missed}")


if __name__ == "__main__":
    main()
