"""The commands with which a researcher submits work and follows it."""
