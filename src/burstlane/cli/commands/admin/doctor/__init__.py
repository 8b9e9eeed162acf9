"""This package is the `doctor` command, which proves that each pool works and writes a report."""
