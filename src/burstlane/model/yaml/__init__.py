"""Turns the text of our own YAML files into checked records, with errors that name the line."""
