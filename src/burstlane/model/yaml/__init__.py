"""This package turns our own YAML files into checked records, with errors that name the line."""
