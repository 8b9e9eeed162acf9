"""A made-up cloud, as a third party would package it for burstlane."""
