"""This folder lets people into a running member: it serves `exec` and `forward`."""
