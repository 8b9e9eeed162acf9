"""This Slurm Prolog keeps one user's jobs from connecting to another's, on any node.

A receiving node can't see who opened a connection, so the sending node writes the user's uid into
the SYN's acknowledgement number, which TCP ignores and which no ordinary user can set. A job's
socket then answers only its own uid, or a caller that is no job: Slurm, a login node, the gateway.
"""

import ipaddress
from collections.abc import Iterable

PROLOG = "/etc/slurm/burstlane-prolog"

# It is one transaction, and the same for each of a user's jobs, so many may start at once.
_SCRIPT = """\
#!/bin/sh
# burstlane: keeps this job's user and other users' jobs from connecting to each other.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin
uid=$SLURM_JOB_UID
case $uid in 0) exit 0 ;; '' | *[!0-9]*) exit 1 ;; esac
t="inet burstlane_users"
opening="tcp flags & (syn | ack) == syn"
stranger=4294967295
nft -f - <<RULES
add table $t
add map $t users {{ typeof meta skuid : verdict; }}
add map $t callers {{ typeof tcp ackseq : ct mark; }}
add chain $t input {{ type filter hook input priority filter; }}
add chain $t output {{ type filter hook output priority filter; }}
add chain $t user_$uid
add chain $t calls_$uid
flush chain $t input
flush chain $t output
flush chain $t user_$uid
flush chain $t calls_$uid
add rule $t input $opening tcp ackseq != 0 ct mark set $stranger
add rule $t input $opening ct mark set tcp ackseq map @callers
add rule $t output meta skuid vmap @users
add rule $t user_$uid ct direction reply ct mark != {{ 0, $uid }} counter drop
add rule $t user_$uid ct direction reply accept
add rule $t user_$uid oifname "lo" goto calls_$uid
{to_nodes}
add rule $t calls_$uid $opening tcp ackseq set $uid
add rule $t calls_$uid udp dport >= 1024 counter reject
add element $t users {{ $uid : jump user_$uid }}
add element $t callers {{ $uid : $uid }}
RULES
"""


def prolog_script(networks: Iterable[str]) -> str:
    """Return the Prolog for a cluster whose nodes are in these IPv4 networks."""
    rules = [
        f"add rule $t user_$uid ip daddr {ipaddress.IPv4Network(network)} goto calls_$uid"
        for network in networks
    ]
    return _SCRIPT.format(to_nodes="\n".join(rules))
