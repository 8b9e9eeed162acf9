#!/bin/sh
# A rented node runs this beside slurmd, and drains itself whenever it has been open for two looks.
# A server that still wants it open undoes that at once. Without a server it is shut before any job
# that Slurm has requeued from another rented node may start again.
PATH=$PATH:/usr/local/bin:/usr/bin:/bin
node=$1 seconds=$2 reason=$3 was_open=

while sleep "$seconds" && [ -e "/proc/$(cat "${0%/*}/slurmd.pid")/stat" ]; do
    # Any other state has a reason of its own, which has to stand.
    case $(sinfo --all --noheader --nodes="$node" --format=%T) in
        idle* | mixed* | allocated* | completing* | planned*)
            [ -z "$was_open" ] || scontrol update NodeName="$node" State=DRAIN Reason="$reason"
            was_open=yes
            ;;
        *) was_open= ;;
    esac
done
