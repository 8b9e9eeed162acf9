"""The fitted constants of the rule for lanes with a `delay_cost`.

`python -m benchmarks.fit_delay` searches for them, and reports each history that it leaves out.
docs/reference/benchmarks.md gives its results.
"""

HALF_SAVING_GPUS = 1.0
"""A job of this many GPUs saves half of its rent by running at home. The other half is spent on
the work that it keeps out. Larger jobs save more, as they take GPUs that would have stood idle.
"""
BACKLOG_WEIGHT = 1.0
"""Each hour for which the waiting work would fill home counts as this many hours of delay."""
RESUMABLE_HALF_SAVING_GPUS = 64.0
"""This is `HALF_SAVING_GPUS` for a job that checkpoints. It can burst now and come home later, so
waiting saves it far less.
"""
PAUSE_HORIZON_H = 1.0
"""A pause has to pay for itself within this many hours, as home may open by itself after that."""
