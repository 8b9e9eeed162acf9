# The first program of each pod: `sh start.sh ORDERS`. It runs in the busybox that lies beside it.
set -eu
here=${0%/*}
# The pod's log is for the command's output. The engine reads the supervisor's own errors here.
[ ! -w /dev/termination-log ] || exec 2>>/dev/termination-log
[ -n "${BURSTLANE_ECHO_LOG:-}" ] || echo "burstlane: the output is only in 'burstlane logs'"

# A rented node may have one name in the cluster and another in burstlane: "theirs=ours ...".
for pair in ${BURSTLANE_NODE_NAMES:-}; do
    if [ "${pair%%=*}" = "$BURSTLANE_NODE" ]; then BURSTLANE_NODE=${pair#*=}; fi
done
unset BURSTLANE_NODE_NAMES

# The image has no account for this user, and libraries such as PyTorch look for a name and a home.
export USER="${USER:-burstlane}"
if [ ! -w "${HOME:-/}" ]; then
    export HOME="$BURSTLANE_SCRATCH/home"
    mkdir -p "$HOME"
fi

# What the image has comes first.
export PATH="$PATH:$here/shell"
if [ ! -e /etc/ssl/certs/ca-certificates.crt ] && [ -e "$here/roots.pem" ]; then
    export SSL_CERT_FILE="${SSL_CERT_FILE:-$here/roots.pem}"
fi

exec "$here/lib/loader" --library-path "$here/lib" "$here/python" -X utf8 \
    -m burstlane.supervisor member "$1" "$JOB_COMPLETION_INDEX"
