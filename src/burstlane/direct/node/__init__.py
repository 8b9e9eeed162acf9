"""This folder runs on a direct node: its set-up, and the agent that starts its work."""
