"""This folder holds what `burstlane connect gcp` creates: a network, a bucket with its signer,
and the reaper.
"""
