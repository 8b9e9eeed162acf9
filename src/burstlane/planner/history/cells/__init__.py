"""Turns a table's cells into columns of numbers, by working out their meanings and units."""
