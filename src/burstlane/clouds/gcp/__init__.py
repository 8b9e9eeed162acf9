"""This folder holds everything that calls Google Cloud: machines, prices, buckets and set-up."""
