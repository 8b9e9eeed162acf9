"""This package holds the shapes of the API's replies, for the server, client and dashboard.

Money is a decimal string, and times are ISO 8601 in UTC. `--json` prints the same shapes.
"""
