"""This folder holds the Kubernetes engine, in which each attempt is a Job in a team's namespace."""
