"""What runs on a direct node: its set-up, and the agent that starts the work it was rented for."""
