"""This folder holds the Slurm engine, which works through Slurm's own commands."""
