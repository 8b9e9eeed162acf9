"""This folder has one module for each revision."""
