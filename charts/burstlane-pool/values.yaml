# The teams that may burst into this cluster. Each gets the namespace `burstlane-TEAM`.
teams: [default]
# Further namespaces, for the teams that the pool's `kubernetes.namespaces` puts elsewhere.
namespaces: []
# Who the pool's kubeconfig signs in as, beside the service account that this chart makes. For
# example: [{kind: Group, name: burstlane}].
subjects: []
# Whether only a team's own pods may connect to its pods. The network plug-in has to enforce it.
networkPolicies: true
