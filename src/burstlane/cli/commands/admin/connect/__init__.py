"""This package has `connect` and `disconnect`, which add a cloud pool and remove it."""
