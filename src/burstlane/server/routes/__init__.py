"""This package holds the routes of the HTTP API, with one module for each subject.

A route's docstring is its description in `/openapi.json`.
"""
