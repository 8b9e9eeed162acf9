"""This package is the server: the HTTP API, sign-in, metrics and the dashboard."""
