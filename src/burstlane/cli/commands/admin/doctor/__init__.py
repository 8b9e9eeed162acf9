"""The `doctor` command, which proves that a pool works and writes a report."""
