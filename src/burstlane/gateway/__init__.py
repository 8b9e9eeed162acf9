"""The proxy in front of services. It is a process of its own, with no database.

A request passes from `inbound` (the client's connection) through `proxy` (routing and access) and
`services` (the choice of a replica) to `outbound` (the replica's connection), and its `exchange`
ties those together. Modules import each other in one direction only: where a lower one calls back
up, it names what it needs as a Protocol.
"""
