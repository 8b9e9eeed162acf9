"""This folder joins people's `exec` and `forward` to the tunnels that attempts keep open."""
