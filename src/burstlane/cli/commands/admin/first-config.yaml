# `burstlane check` validates this file, and `burstlane up` loads it.
currency: USD

pools:
  home:
    engine: local            # this machine
    on_prem: true
    # country: GB            # tiers such as uk-only need it
    # gpus: A100:2           # detected when absent; found here: FOUND
    gpu_hour_cost: 0.90      # for chargeback

  rehearsal:
    cloud: sandbox           # local processes with made-up prices: it costs nothing
    joins: home
    max_gpus: 4              # a hard cap
    idle_timeout: 1m
    offers:
      - {type: gpu, gpus: "A100:1", cpus: 8, memory: 64GB, on_demand: 3.00, spot: 1.00}
      - {type: cpu, cpus: 8, memory: 32GB, on_demand: 0.40, spot: 0.15}

lanes:                       # the first that matches says where work may go
  - name: default
    pools: [home, rehearsal]
    delay_cost: 3.00         # what one job's hour of delay is worth; more means less waiting
    max_wait: 1m             # no job waits longer

teams:
  default: {budget: 100}     # burst spend per calendar month

# datasets:
#   claims: {tier: on-prem, size: 2TB, copies: {home: /data/claims}}
