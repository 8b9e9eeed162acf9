"""This package bursts into a Kubernetes cluster whose own autoscaler rents the nodes.

A rented node is two Jobs. Its *claim* asks for a whole node of the offer, which makes the
autoscaler bring one, and is then suspended and stays as the node's record. Its *link* keeps the
node, and carries calls to and from home. Attempts are the Kubernetes engine's usual Jobs.
"""
