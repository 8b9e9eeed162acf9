"""This folder runs one member from start to result: its commands, its log and its stop."""
