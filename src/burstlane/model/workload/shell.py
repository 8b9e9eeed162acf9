"""Workload files and supervisors share this convention about the shell."""

# A script with this first line runs exactly as `bash -c` would run it.
PLAIN_SHELL = "set +e +o pipefail"
