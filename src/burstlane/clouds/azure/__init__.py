"""This folder holds everything that calls Azure: machines, prices, containers and set-up."""
