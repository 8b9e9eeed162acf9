"""`connect` and `disconnect`: the little that a direct pool needs, and its place in the config."""
