"""This package finds out who is calling, and refuses or slows down those who may not."""
