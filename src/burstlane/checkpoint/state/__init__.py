"""This folder takes live state apart: plain values, arrays, generators and stateful objects."""
