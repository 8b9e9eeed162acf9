"""Copies datasets to pools, and deletes what has expired."""
