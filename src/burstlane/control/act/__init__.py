"""This folder makes the outside calls that committed records ask for, until they answer."""
