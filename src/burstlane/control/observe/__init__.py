"""Looks at engines, clouds, queues and replicas, and turns what has changed into events."""
