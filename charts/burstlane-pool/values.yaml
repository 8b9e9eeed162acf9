# The teams that may burst into this cluster. Each gets the namespace `burstlane-TEAM`.
teams: [default]
# Further namespaces, for the teams that the pool's `kubernetes.namespaces` puts elsewhere.
namespaces: []
# Who the pool's kubeconfig signs in as, beside the service account that this chart makes. For
# example: [{kind: Group, name: burstlane}].
subjects: []
# Whether only a team's own pods may connect to its pods, and work with restricted data is shut off
# from the internet. The cluster's network plug-in has to enforce NetworkPolicy.
networkPolicies: true
# The public address ranges that work with restricted data may reach, such as its bucket's.
internet: []
