"""The commands that show who spent what."""
