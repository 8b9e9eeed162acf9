# The life of a rented machine, as root. script.py puts the variables before this, and drops the
# comments. It needs only a POSIX shell, curl and tar, so that it can end the machine whatever else
# has failed.
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
HERE=/opt/burstlane
RUN=/run/burstlane
LOG=/var/log/burstlane.log
export PATH
umask 022

say() { echo "$(date -u +%FT%TZ) $*"; }

# metadata HEADER PATH: prints what the cloud's metadata service has at that path.
metadata() { curl -fsS --noproxy '*' --max-time 10 -H "$1" "$METADATA$2"; }

# delete URL JSON: sends DELETE with the JSON's access_token. The token goes on a pipe, where no
# other user sees it.
delete() {
    access=$(echo "$2" | sed -n 's/.*"access_token" *: *"\([^"]*\)".*/\1/p')
    [ -n "$access" ] || return 1
    status=$(echo "Authorization: Bearer $access" |
        curl -sS --max-time 30 -X DELETE -H @- -o /dev/null -w '%{http_code}' "$1")
    say "Asked for this machine's deletion: $status"
    case $status in 2??) ;; *) return 1 ;; esac
}

# Where powering off does not end the bill, the provider's DELETION script asks the cloud to delete
# this machine. TRIES is 0 where there is no such script, or no identity with which to ask, and then
# the reaper deletes it. The script runs in a subshell, so that no error in it can stop the power-off.
destroy() {
    say "Destroying this machine: $1"
    tries=$TRIES
    [ "$tries" -eq 0 ] || nft insert rule inet burstlane internet meta skuid 0 accept 2>/dev/null
    pause=1
    while [ "$tries" -gt 0 ] && ! (eval "$DELETION"); do
        tries=$((tries - 1))
        [ "$tries" -eq 0 ] || sleep "$pause"
        [ "$pause" -ge 32 ] || pause=$((pause * 2))
    done
    # The second is for a shutdown that hangs.
    poweroff && sleep 60
    poweroff -f
    exit
}

# ask PATH CURL_OPTION...: 0 if a server agreed, 1 if one refused, 2 if none answered.
ask() {
    path=$1
    shift
    [ -z "$CA" ] || set -- --cacert "$RUN/ca.pem" --capath "$RUN/none" "$@"
    [ -z "$VIA" ] || set -- --connect-to "::$VIA" "$@"
    for server in $SERVERS; do
        status=$(echo "Authorization: Bearer $TOKEN" | curl -sSg --noproxy '*' -H @- "$@" \
            --connect-timeout 5 -w '%{http_code}' "$server/v1/nodes/$NODE/$path") || continue
        case $status in 200) return 0 ;; 4??) return 1 ;; esac
    done
    return 2
}

fetch_supervisor() {
    about="machine=$(uname -m)&python=$(python3 -V 2>/dev/null | grep -o '3\.[0-9]*' | head -n 1)"
    # The watch ends this wait, when the token expires.
    until ask "supervisor?$about" --speed-limit 1 --speed-time 300 -o "$HERE/supervisor.tgz"; do
        [ $? -eq 2 ] || { head -c 500 "$HERE/supervisor.tgz" && echo && return 1; }
        sleep 1
    done
    mkdir -p "$HERE/supervisor" && tar -xzf "$HERE/supervisor.tgz" -C "$HERE/supervisor" &&
        rm "$HERE/supervisor.tgz" || return
    # A server on another system sends only the parts. See kit.py.
    [ ! -d "$HERE/supervisor/kit" ] || {
        mv "$HERE/supervisor/kit" "$HERE/kit" && PYTHONPATH=$HERE/kit python3 -s -m \
            burstlane.engines.kubernetes.runtime "$HERE/supervisor" --no-shell && rm -r "$HERE/kit"
    }
}

restart_sshd() {
    # Connections that are open stay so.
    systemctl try-restart ssh.service 2>/dev/null || systemctl try-restart sshd.service
}

# On a direct node, the image's own sshd lets the server in, and gateways as far as replicas' ports.
# Of sshd's settings the first counts, but a Match block has to come last.
set_up_sshd() {
    at=/etc/ssh/burstlane gateway=burstlane-gateway
    install -d "$at" && install -m 600 /dev/null "$at/host_key" &&
        printf %s "$HOST_KEY" >"$at/host_key" && echo "$SERVER_KEY" >"$at/root" &&
        useradd --system --no-create-home --home-dir / --shell /bin/sh --password '*' $gateway &&
        echo "restrict,port-forwarding $GATEWAY_KEY" >"$at/$gateway" &&
        stock=$(cat /etc/ssh/sshd_config) || return
    cat >/etc/ssh/sshd_config <<CONFIG
HostKey $at/host_key
$stock
Match User $gateway
AllowTcpForwarding local
AllowStreamLocalForwarding no
PermitOpen 127.0.0.1:*
ForceCommand echo burstlane link && exec cat
Match User root,$gateway
AuthorizedKeysFile $at/%u
PermitRootLogin prohibit-password
AllowTcpForwarding yes
AllowStreamLocalForwarding yes
ClientAliveInterval 30
CONFIG
    restart_sshd
}

# The server's link runs this for as long as it lasts. A link that died unnoticed would still hold
# the port for calls home, so its sshd is ended first.
link() {
    if read -r old 2>/dev/null <"$RUN/link" && grep -qs ^sshd "/proc/$old/comm"; then
        kill "$old"
        for _ in 1 2 3 4 5; do [ ! -e "/proc/$old" ] || sleep 0.2; done
    fi
    echo "$PPID" >"$RUN/link"
    echo burstlane link
    tail -n "$([ -n "${old:-}" ] && echo 20 || echo +1)" --pid=$$ -f "$LOG" &
    exec cat >/dev/null
}

boot() {
    [ -z "$HOST_KEY" ] || set_up_sshd || return
    printf %s "$CA" >"$RUN/ca.pem" && printf %s "$FACTS" >"$RUN/facts.json" || return
    [ -e "$HERE/supervisor/python" ] || fetch_supervisor || return
    at=$HERE/supervisor
    printf '#!/bin/sh\nexec %s "$@"\n' \
        "$at/lib/loader --library-path $at/lib $at/python -X utf8" >"$HERE/python" &&
        chmod 755 "$HERE/python" && "$HERE/python" -S -c ''
}

live() {
    if ! boot; then
        words=$(tail -n 3 "$LOG" | tr -c 'A-Za-z0-9.,:/()_-' ' ' | tail -c 500)
        ask enrol --max-time 10 -o /dev/null -H 'Content-Type: application/json' \
            -d "{\"failure\": \"$words\"}"
        destroy "it could not start the supervisor"
    fi
    # One that was killed, as for want of memory, takes up where it was.
    for _ in 1 2 3 4 5; do
        "$HERE/python" -m "$MODULE" "$RUN" && break
        sleep 1
    done
    destroy "its supervisor has ended"
}

# The supervisor keeps the lease's end in this file. It goes at a reboot, with all that a node needs.
watch() {
    while read -r deadline <"$RUN/deadline" && [ "$(date +%s)" -lt "$deadline" ]; do sleep 1; done
    destroy "its time is up"
}

detach() { setsid /bin/sh "$HERE/node.sh" "$1" </dev/null >>"$LOG" 2>&1 & }

watch_under_systemd() {
    [ -d /run/systemd/system ] || return
    cat >/etc/systemd/system/burstlane-lease.service <<UNIT || return
[Unit]
Description=Destroy this machine when its burstlane lease ends
[Service]
ExecStart=/bin/sh $HERE/node.sh watch
Restart=always
OOMScoreAdjust=-1000
[Install]
WantedBy=multi-user.target
UNIT
    # Waiting for the start would deadlock where this very script holds up the boot. A new unit
    # needs no reload, which is slow.
    systemctl enable --no-reload burstlane-lease.service &&
        systemctl start --no-block burstlane-lease.service
}

start() {
    # Google Cloud runs this at every boot.
    if grep -qxF "TOKEN=$TOKEN" "$HERE/node.sh" 2>/dev/null; then
        [ -e "$RUN/deadline" ] || destroy "it has rebooted"
        return
    fi
    mkdir -p "$HERE" "$RUN" && chmod 700 "$RUN" && install -m 700 "$0" "$HERE/node.sh" &&
        install -m 600 /dev/null "$LOG" && echo "$DEADLINE" >"$RUN/deadline" &&
        command -v setsid >/dev/null || destroy "it can't keep its files"
    watch_under_systemd || detach watch
    detach live
}

case ${1:-} in
    live) live ;;
    watch) watch ;;
    link) link ;;
    restart-sshd) restart_sshd ;;
    *) start ;;
esac
