apiVersion: v2
name: burstlane-pool
description: The namespaces and rights with which burstlane bursts into a managed cluster.
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.30.0-0"
