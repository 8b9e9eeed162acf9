# torchrun needs no flags: burstlane's variables tell it the nodes, their ranks and where to meet.
name: torchrun
nodes: 2
gpus: 1
requirements: [numpy, torch]
checkpoint: auto
duration: 5m
run: torchrun train.py
