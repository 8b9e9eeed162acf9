"""Replays a history through the production policy, with no database and no real clock."""
