"""This package is the dashboard. Its pages call the API's functions, so they show no more."""
