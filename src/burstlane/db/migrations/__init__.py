"""This folder holds the Alembic migrations. A released one never changes."""
