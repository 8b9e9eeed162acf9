"""This package defines the operator's config file, with one module for each of its sections."""
