"""This folder is the server's side of the outboxes that `storage/outbox` describes.

An outbox is where a member stores its files while it can't reach the server.
"""
