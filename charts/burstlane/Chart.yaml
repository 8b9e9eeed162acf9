apiVersion: v2
name: burstlane
description: Keep steady AI work on the GPUs you own and burst the peaks to the cloud.
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.30.0-0"
