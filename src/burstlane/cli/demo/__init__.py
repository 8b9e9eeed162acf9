"""This package is `burstlane demo`, a tour in a throwaway installation."""
