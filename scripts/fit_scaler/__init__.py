"""Fits the service scaler's constants to recorded request rates."""
