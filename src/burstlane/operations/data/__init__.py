"""This folder copies datasets to pools, and deletes what has expired."""
