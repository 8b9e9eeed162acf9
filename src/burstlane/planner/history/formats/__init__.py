"""Holds a reader for each tool's format, and for each kind of table."""
