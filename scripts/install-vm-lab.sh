#!/usr/bin/env bash
# Installs QEMU and builds the machine image that the tests marked `vm` boot, unless it is there.
# For Debian on x86-64, as root. With `--all`, it also fetches what only `make test-vm` and the
# benchmarks need: PyTorch, a registry, a link with delay, and what joined nodes install.
#
# The image is Debian 12 with what a cloud's stock image has: systemd, cloud-init, OpenSSH, curl
# and a bare python3. Like Ubuntu's, that has neither pip nor venv. It lacks Docker, nftables and
# mdadm, so that a node has to install them. Guests have no route out, so they can install only
# what is stocked here.
set -euo pipefail

CACHE=/var/cache/burstlane-vm-lab
FILES=$(cd "$(dirname "$0")/../tests/support/vm/image" && pwd)
SUITE=bookworm
INSTALLED="linux-image-cloud-amd64 systemd-sysv udev dbus libpam-systemd kmod cloud-init
    openssh-server sudo curl ca-certificates iproute2 procps e2fsprogs python3"
STOCKED="nftables docker.io apparmor mdadm python3-venv"
PATH=$PATH:/usr/sbin:/sbin

install_on_this_machine() {
    local package absent=()
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
            absent+=("$package")
    done
    ((${#absent[@]})) || return 0
    echo "Installing ${absent[*]}"
    apt-get -qq -o DPkg::Lock::Timeout=300 update
    DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install --yes \
        --no-upgrade --no-install-recommends "${absent[@]}" >/dev/null
}

debian_mirror() {
    apt-get -qq -o DPkg::Lock::Timeout=300 update
    # shellcheck disable=SC2016  # apt expands this
    apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p | grep .
}

# add_to_mirror STATUS MIRROR PACKAGE...: downloads what `apt-get install` would fetch in a guest
# whose dpkg has that status file. A guest may be using the mirror, so no file in it is rewritten.
add_to_mirror() {
    local status=$1 mirror=$2 state=$CACHE/apt stock=$CACHE/public/debian file name
    local apt=(apt-get -qq -o Dir::State="$state" -o Dir::State::status="$status"
        -o Dir::Cache="$state" -o Dir::Cache::archives="$state/archives" -o APT::Sandbox::User=root
        -o Dir::Etc::sourcelist="$state/sources.list" -o Dir::Etc::sourceparts="$state/none")
    rm -rf "$state"
    mkdir -p "$state"/{lists/partial,archives/partial,none} "$stock"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $SUITE main" \
        >"$state/sources.list"
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends "${@:3}"
    for file in "$state"/archives/*.deb; do
        # An emulated CPU would take minutes over xz. A % would be misread in a URL.
        name=$(basename "$file" | tr % _)
        [ -e "$file" ] && [ ! -e "$stock/$name" ] || continue
        rm -rf "$state/unpacked" && dpkg-deb --raw-extract "$file" "$state/unpacked"
        dpkg-deb -Znone --build "$state/unpacked" "$state/$name" >/dev/null
        mv "$state/$name" "$stock"
    done
    mkdir "$state/index"
    (cd "$stock" && apt-ftparchive packages . >"$state/index/Packages")
    (cd "$state/index" && apt-ftparchive release . >"$state/Release")
    mv "$state/index/Packages" "$state/Release" "$stock"
    rm -rf "$state"
}

stock_debian_packages() {
    rm -rf "$CACHE/public/debian" "$CACHE/packages.txt"
    # shellcheck disable=SC2086  # one word for each package
    add_to_mirror "$1/var/lib/dpkg/status" "$2" $STOCKED
}

# Adds Debian's packages to the mirror of an image that is already built, unless it has them.
stock_more_packages() {
    grep -qsxF "$*" "$CACHE/packages.txt" && return
    debugfs -R "cat /var/lib/dpkg/status" "$CACHE/disk.raw" >"$CACHE/status" 2>/dev/null
    add_to_mirror "$CACHE/status" "$(debian_mirror)" "$@"
    echo "$*" >>"$CACHE/packages.txt"
}

# The guest gets no identity of its own, and nothing in it calls out by itself.
finish_tree() {
    local tree=$1 unit
    cp -r "$FILES/." "$tree"
    echo "nameserver 127.0.0.1" >"$tree/etc/resolv.conf"
    echo "LABEL=root / ext4 defaults 0 0" >"$tree/etc/fstab"
    echo localhost >"$tree/etc/hostname"
    echo LANG=C.UTF-8 >"$tree/etc/default/locale"
    : >"$tree/etc/machine-id"
    rm -f "$tree"/etc/ssh/ssh_host_*
    # This authority stands in for the public ones that a stock image trusts.
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 3650 \
        -subj "/CN=burstlane VM lab" -keyout "$CACHE/ca.key" -out "$CACHE/ca.pem" 2>/dev/null
    cat "$CACHE/ca.pem" >>"$tree/etc/ssl/certs/ca-certificates.crt"
    cp "$CACHE/ca.pem" "$tree/usr/local/share/ca-certificates/lab.crt"
    unshare --pid --fork --mount-proc="$tree/proc" chroot "$tree" \
        systemctl --quiet enable systemd-networkd
    for unit in systemd-timesyncd.service e2scrub_reap.service modprobe@{drm,efi_pstore}.service \
        {apt-daily,apt-daily-upgrade,dpkg-db-backup,e2scrub_all,fstrim}.timer getty.target; do
        ln -sf /dev/null "$tree/etc/systemd/system/$unit"
    done
    touch "$tree"/{etc,var}/.updated # Or the first boot would build its caches again.
}

# /dev/kvm may open and yet not run a stock kernel, as inside some virtual machines. A kernel that
# does run soon panics for want of a disk, which ends QEMU.
kvm_works() {
    [ -w /dev/kvm ] && timeout -s KILL 10 qemu-system-x86_64 -accel kvm -cpu host -m 256 \
        -nodefaults -display none -no-reboot -serial stdio -kernel "$CACHE/kernel" \
        -append "console=ttyS0 panic=-1" </dev/null 2>/dev/null | grep "Unable to mount" >/dev/null
}

build_image() {
    local tree=$CACHE/tree mirror
    echo "Building the VM lab's image in $CACHE"
    mirror=$(debian_mirror)
    rm -rf --one-file-system "$tree" "$CACHE/disk.raw" "$CACHE/edition"
    # shellcheck disable=SC2086  # one word for each package
    unshare --mount --pid --fork --kill-child mmdebstrap --quiet --mode=root --variant=minbase \
        --include="$(printf '%s,' $INSTALLED)" "$SUITE" "$tree" "deb $mirror $SUITE main"
    stock_debian_packages "$tree" "$mirror"
    finish_tree "$tree"
    cp "$tree"/boot/vmlinuz-* "$CACHE/kernel"
    cp "$tree"/boot/initrd.img-* "$CACHE/initrd"
    mke2fs -qF -t ext4 -L root -d "$tree" "$CACHE/disk.raw" 20G >/dev/null
    rm -rf --one-file-system "$tree"
    if kvm_works; then echo kvm; else echo tcg; fi >"$CACHE/accelerator"
}

# Downloads wheels for the guest's Python, unless they were asked for before.
stock_wheels() {
    grep -qsxF "$*" "$CACHE/wheels.txt" && return
    python3 -m pip download --quiet --dest "$CACHE/public/wheels" --only-binary :all: \
        --python-version 3.11 "$@"
    echo "$*" >>"$CACHE/wheels.txt"
}

# A page for each project, as a Python package index has.
index_wheels() {
    local wheel project
    rm -rf "$CACHE/public/simple"
    for wheel in $(cd "$CACHE/public/wheels" && echo *.whl); do
        project=$CACHE/public/simple/$(echo "${wheel%%-*}" | tr '[:upper:]' '[:lower:]' | tr _. -)
        mkdir -p "$project"
        echo "<a href=\"../../wheels/$wheel\">$wheel</a>" >>"$project/index.html"
    done
}

install_on_this_machine qemu-system-x86 qemu-utils mmdebstrap debian-archive-keyring e2fsprogs \
    genisoimage apt-utils busybox-static bubblewrap openssh-client openssl iproute2 nftables tini
mkdir -p "$CACHE/public"
exec 9>"$CACHE/lock" && flock 9
edition=$({
    echo "$SUITE $INSTALLED $STOCKED" && declare -f build_image finish_tree
    find "$FILES" -type f | sort | xargs cat
} | sha256sum)
if [ "$(cat "$CACHE/edition" 2>/dev/null)" != "$edition" ]; then
    build_image
    echo "$edition" >"$CACHE/edition"
fi
stock_wheels numpy
if [ "${1:-}" = --all ]; then
    install_on_this_machine docker-registry vde-switch vde-wirefilter
    stock_wheels torch==2.13.0
    # A node that joins Kubernetes.
    stock_more_packages containerd containernetworking-plugins iptables
    # A node that joins Slurm, and the NFS server and the modules of its home.
    stock_more_packages wireguard-tools slurmd slurm-client munge nfs-common environment-modules
    install_on_this_machine nfs-ganesha nfs-ganesha-vfs environment-modules sudo
fi
index_wheels
