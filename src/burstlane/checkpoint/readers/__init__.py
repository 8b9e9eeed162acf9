"""This folder reads stored checkpoints: into live state, into a listing, or into another format."""
