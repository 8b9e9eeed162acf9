"""Decides what to start, stop, rent and release. It reads the state and returns a plan."""
