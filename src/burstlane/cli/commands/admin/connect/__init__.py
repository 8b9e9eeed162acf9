"""This package has `connect` and `disconnect`, which add a cloud pool and remove it."""

# A new pool may rent this many GPUs, and this many nodes without any, unless told otherwise.
SMALL_CAP = 4
