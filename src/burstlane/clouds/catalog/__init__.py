"""This folder finds what the real clouds sell, and at what price, from tables, APIs and files."""
