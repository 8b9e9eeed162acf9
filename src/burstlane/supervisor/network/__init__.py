"""This folder holds a node's networking: calls and reports to the server, ports and relays."""
