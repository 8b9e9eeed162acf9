"""The server's side of the outboxes that `storage/outbox` describes."""
