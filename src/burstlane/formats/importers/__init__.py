"""Converts SkyPilot's and dstack's files into workload files."""
