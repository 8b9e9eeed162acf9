"""This package keeps objects in folders and buckets, and commits manifests behind a fence.

`store` has the Protocol that every store implements, and `locations` opens one by its URL.
"""
