"""This folder keeps what a job makes: snapshots while it runs, and its outputs when it ends."""
