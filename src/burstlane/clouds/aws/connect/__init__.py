"""This folder holds what `burstlane connect aws` creates: a security group, a bucket and the
reaper.
"""
