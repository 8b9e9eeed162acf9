"""This folder holds how a rented machine boots and reaches home: script, WireGuard and firewall."""
