# Afterwards: burstlane trials search --lowest error
name: search
type: sweep
sweep:
  DEGREE: [1, 3, 7]
  PENALTY: [0.001, 10]
duration: 1m
run: python fit.py
