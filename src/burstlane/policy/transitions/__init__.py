"""Applies events and plans to the state. Nothing else changes it."""
