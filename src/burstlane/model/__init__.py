"""This package holds the frozen data that all others share, and defines the two file formats.

Nothing in it does I/O.
"""
