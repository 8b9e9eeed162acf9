"""The `connect` and `disconnect` commands, which add a cloud pool and remove it."""
