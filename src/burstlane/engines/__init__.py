"""Engines run attempts on nodes. `engine` has the Protocol, and the rest implement it."""
