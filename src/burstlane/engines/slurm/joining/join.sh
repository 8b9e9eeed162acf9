# This makes a machine a node of a Slurm cluster, as root. joiner.py puts the variables before it.
# BARE is set on a cloud's machine, which may lack everything. Any other image is the operator's.
set -e
PATH=$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/sbin
umask 022

has() { command -v "$1" >/dev/null; }
die() { echo "$*" >&2 && exit 1; }
under_systemd() { [ -d /run/systemd/system ]; }

# Azure's image pins Ubuntu's Slurm packages out of reach, so pins are left unread.
apt_without_pins() {
    program=$1
    shift
    DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 "$program" -o DPkg::Lock::Timeout=300 \
        -o Dir::Etc::PreferencesParts="$FOLDER/no-pins" "$@"
}

# At first boot the image's own updates often hold apt's lists, whose lock has no timeout.
update_lists() {
    [ -z "${lists_are_fresh:-}" ] || return 0
    for pause in 3 10 30; do apt_without_pins apt-get -qq update && break || sleep $pause; done
    lists_are_fresh=yes
}

add_packages() {
    if has apt-get; then
        update_lists
        apt_without_pins apt-get -qqy --no-install-recommends install "$@" >/dev/null
    else
        dnf -qy install "$@"
    fi
}

# install_slurmd: installs the newest release on offer that the controller accepts.
install_slurmd() {
    has apt-get || die "The image has no slurmd. Name its packages in slurm.rented.packages."
    update_lists
    offered=$(apt_without_pins apt-cache madison slurmd slurm-smd-slurmd | awk '{ print $3, $1 }')
    chosen=$(echo "$offered" | grep -E "^($(echo "$RELEASES" | tr ' ' '|'))" | sort -V | tail -n 1)
    version=${chosen% *}
    case ${chosen#* } in
        slurmd) add_packages slurmd="$version" slurm-client="$version" ;;
        slurm-smd-slurmd)
            add_packages slurm-smd="$version" slurm-smd-slurmd="$version" slurm-smd-client="$version"
            ;;
        *)
            die "The controller accepts slurmd $RELEASES, but the image can install" \
                "${offered:-none}. Name your own packages in slurm.rented.packages."
            ;;
    esac
}

# Ubuntu has no Apptainer of its own, and its makers keep an archive for it.
install_apptainer() {
    add_packages apptainer 2>/dev/null && return
    grep -qx ID=ubuntu /etc/os-release && add-apt-repository -y ppa:apptainer/ppa >/dev/null &&
        add_packages apptainer
}

install_software() {
    # The package's own unit would start a slurmd that looks for home's config.
    if under_systemd; then systemctl --quiet mask --runtime --now slurmd.service || true; fi
    # shellcheck disable=SC2086  # one word for each package, and a path may have a `*`
    [ -z "$PACKAGES" ] || add_packages $PACKAGES
    has slurmd || install_slurmd
    lacking=
    for need in $NEEDS; do
        has "${need%%=*}" || [ -e "${need%%=*}" ] || lacking="$lacking ${need#*=}"
    done
    # shellcheck disable=SC2086  # one word for each package
    [ -z "$lacking" ] || add_packages $lacking
    if [ "$CONTAINER" = apptainer ] && ! has apptainer && ! install_apptainer; then
        [ -z "$CONTAINER_IS_NAMED" ] ||
            die "Apptainer can't be installed. Name its package in slurm.rented.packages."
        echo "Apptainer can't be installed, so this node runs no images."
    fi
}

check_release() {
    release=$(slurmd -V | grep -oE '[0-9]{2}\.[0-9]{2}' | head -n 1)
    case " $RELEASES " in
        *" $release "*) ;;
        *) die "The node has slurmd $release, but the controller accepts only $RELEASES." ;;
    esac
}

# This daemon has a socket of its own, beside any that the package started with a key of its own.
start_munge() {
    at=${MUNGE_SOCKET%/*}
    install -d -m 711 "$at"
    echo "$MUNGE_KEY" | base64 -d | install -m 400 /dev/stdin "$at/key"
    munged --force --socket="$MUNGE_SOCKET" --key-file="$at/key" --pid-file="$at/pid" \
        --seed-file="$at/seed" --log-file="$at/log"
}

# slurmd takes orders only from root and from this uid.
add_slurm_user() {
    [ "$SLURM_UID" = 0 ] || getent passwd "$SLURM_USER" >/dev/null ||
        echo "$SLURM_USER:*:$SLURM_UID:65534::/nonexistent:/usr/sbin/nologin" >>/etc/passwd
}

# NVIDIA's driver makes its device files only when it is first used, and some images never do.
make_nvidia_devices() {
    has nvidia-smi || return 0
    count=$(nvidia-smi --list-gpus | grep -c '^GPU ') || return 0
    set -- /dev/nvidia[0-9]*
    [ -e "$1" ] || for minor in $(seq 0 $((count - 1))); do
        mknod -m 666 "/dev/nvidia$minor" c 195 "$minor"
    done
}

# Slurm refuses the node if this lists fewer GPUs than were rented.
gres_conf() {
    echo AutoDetect=off
    for device in $GPU_DEVICES; do
        [ ! -c "$device" ] || echo "Name=gpu ${GPU_TYPE:+Type=$GPU_TYPE }File=$device Flags=$GPU_FLAGS"
    done | sort -V | head -n "$GPUS"
}

plugstack_conf() {
    [ "$CONTAINER" = pyxis ] || return 0
    plugin=$(find /usr/lib /usr/lib64 /usr/local/lib -name spank_pyxis.so 2>/dev/null | head -n 1)
    [ -n "$plugin" ] && has enroot ||
        die "The node lacks Pyxis or Enroot. Name their packages in slurm.rented.packages."
    echo "required $plugin"
}

write_config() {
    printf %s "$SLURM_CONF_TEXT" >"$FOLDER/slurm.conf"
    printf %s "$CGROUP_CONF_TEXT" >"$FOLDER/cgroup.conf"
    printf %s "$USERS" >"$FOLDER/users"
    printf %s "$PROLOGS" >"$FOLDER/prologs"
    printf %s "$PROLOG_TEXT" | install -m 755 /dev/stdin "$FOLDER/prolog"
    [ -z "$ISOLATION_TEXT" ] || printf %s "$ISOLATION_TEXT" | install -m 755 /dev/stdin "$FOLDER/isolate"
    gres_conf >"$FOLDER/gres.conf"
    plugstack_conf >"$FOLDER/plugstack.conf"
    # With auth/slurm, the image's key has to lie beside the config.
    [ ! -e /etc/slurm/slurm.key ] || ln -sf /etc/slurm/slurm.key "$FOLDER"
    # A job that was submitted with no environment looks for the config in the usual place.
    if [ -n "$BARE" ]; then mkdir -p /etc/slurm && ln -sf "$FOLDER/slurm.conf" /etc/slurm; fi
}

make_folders() {
    echo "$OPEN_FOLDERS" | while read -r folder; do
        [ -z "$folder" ] || [ -e "$folder" ] || install -d -m 1777 "$folder"
    done
}

# Under systemd, slurmd needs a unit that leaves its cgroups to it, and the limits of its package's.
start_slurmd() {
    set -- "$(command -v slurmd)" -f "$SLURM_CONF" -Z -N "$NODE" --conf "$NODE_FACTS"
    if under_systemd; then
        set -- systemd-run --quiet --unit=burstlane-slurmd --setenv=SLURM_CONF="$SLURM_CONF" \
            -p Type=forking -p Delegate=yes -p KillMode=process -p TasksMax=infinity \
            -p LimitNOFILE=131072 -p LimitMEMLOCK=infinity -p LimitSTACK=infinity "$@"
    fi
    "$@" || fail_with_log "slurmd did not start"
}

start_resting() {
    printf %s "$REST_TEXT" | install -m 755 /dev/stdin "$FOLDER/rest"
    # shellcheck disable=SC2086  # one word for each argument
    set -- /bin/sh "$FOLDER/rest" "$NODE" $REST_WORDS
    if under_systemd; then
        systemd-run --quiet --unit=burstlane-rest --setenv=SLURM_CONF="$SLURM_CONF" \
            --setenv=PATH="$PATH" "$@"
    else
        nohup "$@" </dev/null >/dev/null 2>&1 &
    fi
}

fail_with_log() {
    ! under_systemd || journalctl --quiet --unit=burstlane-slurmd --output=cat --lines=3 || true
    die "$1: $(grep -E 'error|fatal' "$FOLDER/slurmd.log" 2>/dev/null | tail -n 2)"
}

# A slurmd that is turned away only says so in its log, and tries again for ever.
wait_until_registered() {
    deadline=$(($(date +%s) + 120))
    until scontrol --all show node "$NODE" >/dev/null 2>&1; do
        [ "$(date +%s)" -lt "$deadline" ] || fail_with_log "The controller did not take the node"
        sleep 0.5
    done
}

# Slurm takes the address that a registration comes from for the node's, and does so again at each
# one. So an address that was translated on the way can't be put right from here.
check_address() {
    [ -e /sys/class/net/burstlane0 ] && [ -n "${BURSTLANE_NODE_ADDRESS:-}" ] || return 0
    seen=$(scontrol --all show node "$NODE" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
    [ "${seen:-$BURSTLANE_NODE_ADDRESS}" = "$BURSTLANE_NODE_ADDRESS" ] ||
        die "The controller sees this node at $seen, and not at $BURSTLANE_NODE_ADDRESS." \
            "At home, route the nodes' network to the bridge, with no NAT."
}

mkdir -p "$FOLDER/spool" "$FOLDER/no-pins"
export SLURM_CONF="$FOLDER/slurm.conf"
[ -z "$BARE" ] || install_software
[ -z "$MUNGE_KEY" ] || start_munge
[ -z "$BARE" ] || make_nvidia_devices
add_slurm_user
write_config
make_folders
check_release
start_slurmd
[ -z "$REST_TEXT" ] || start_resting
wait_until_registered
[ -z "$BARE" ] || check_address
