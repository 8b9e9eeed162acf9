"""This folder holds what differs between SQLite and PostgreSQL, behind one Protocol."""
