"""This folder stores trees of files as content-addressed chunks: snapshots, outputs, datasets."""
