"""Decides what to start, stop, rent and release. It reads the state and returns a plan.

Start at `decide`, which lists the steps. docs/internals/scheduler.md explains them.
"""
