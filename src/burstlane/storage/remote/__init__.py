"""Reads and writes teams' own data outside the stores: their buckets, and a model hub."""
