"""This folder holds the kinds of `Store`: folders, buckets, signed URLs, and layers of them."""
