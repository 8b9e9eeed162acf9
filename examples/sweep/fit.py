"""One trial: ridge regression on a noisy curve."""

import json
import os
from pathlib import Path

import numpy as np

degree, penalty = int(os.environ["DEGREE"]), float(os.environ["PENALTY"])
draw = np.random.default_rng(0)
x = draw.uniform(-1, 1, 400)
y = np.sin(5 * x) + draw.normal(0, 0.1, x.size)
train, test = np.split(np.vander(x, degree + 1), 2)
weights = np.linalg.solve(train.T @ train + penalty * np.eye(degree + 1), train.T @ y[:200])
result = {"degree": degree, "penalty": penalty, "error": np.mean((test @ weights - y[200:]) ** 2)}
Path(os.environ["BURSTLANE_OUTPUT_DIR"], "metrics.json").write_text(json.dumps(result))
print(result)
