"""This folder looks at engines, clouds, queues and replicas, and turns changes into events."""
