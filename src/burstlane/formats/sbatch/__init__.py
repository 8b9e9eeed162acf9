"""Translates a Slurm batch script into a workload."""
