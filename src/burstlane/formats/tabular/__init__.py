"""Reads tables as people export them, and writes cells that spreadsheets take for text."""
