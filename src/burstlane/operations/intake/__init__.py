"""This folder checks what is submitted, and refuses what could never run."""
