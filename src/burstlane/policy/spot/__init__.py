"""Forecasts each zone of a spot market, and decides where a job with a deadline should run.

`scripts/fit_spot` compiles `belief`, `moves` and `table` with Numba, so their functions keep to the
subset of Python that Numba supports.
"""
