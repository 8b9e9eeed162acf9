"""This folder holds what `burstlane connect azure` creates: a resource group with a network,
storage and reaper.
"""
