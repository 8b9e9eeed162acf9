"""The state of an installation, and every decision that is made from it.

Nothing here does I/O, reads a clock or draws a random number. Time, prices and observations come in
as arguments and events, so the server, the planner's replay and the tests all run the same code.

Two functions are the way in. `apply(state, event)` changes the state, and `decide(state, now)`
returns a plan, which is then applied like any other event.

The folders are layers. Each imports only those above it in this list, which CI checks:

- `eligibility` says where a workload may run at all, from the config and the fleet alone.
- `spot` forecasts spot markets and plans for deadlines, and `scaling` counts replicas.
- `state` holds the records of workloads, tasks, attempts and nodes, and their indexes.
- `money` meters usage, estimates costs, and says what budgets and fair shares allow.
- `scheduler` holds `decide`, and the checks that are made before a workload is accepted.
- `transitions` holds `apply`. Nothing else changes the records.
- `views` works out what is shown of the state, such as when a queued task should start.

docs/internals/scheduler.md explains how a decision is made.
"""
