"""This folder packs and reads what a workload runs: its code, environment and requirements."""
