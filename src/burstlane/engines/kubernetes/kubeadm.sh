# Makes a stock Debian or Ubuntu machine a node of a kubeadm cluster. kubeadm.py puts the variables
# before this. Each step is skipped if the image has done it, and the whole may be run again.
export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
umask 022

has() { command -v "$1" >/dev/null; }
fail() { echo "$*" >&2; exit 1; }

install_packages() {
    has apt-get || fail "The image lacks $*, and has no apt. Use Debian or Ubuntu, or add them."
    apt="apt-get -qqy -o DPkg::Lock::Timeout=300 --no-install-recommends"
    # At first boot the image's own updates often hold apt's lists.
    for _ in 1 2 3; do
        $apt update && $apt install "$@" >/dev/null && return
        sleep 3
    done
    fail "Could not install $*. Use an image that has them, or let nodes reach their mirror."
}

# The cluster's own release is fetched, because a kubelet must not be newer than its API server.
fetch_program() {
    ! has "$1" || ! "$@" | grep -qwF "$VERSION" || return 0
    case $(uname -m) in aarch64) machine=arm64 ;; *) machine=amd64 ;; esac
    url=$DOWNLOADS/$VERSION/bin/linux/$machine/$1 file=/usr/local/bin/$1
    get="curl -fsSL --retry 5 --connect-timeout 20 --speed-limit 1000 --speed-time 120"
    sum=$($get "$url.sha256") && $get -o "$file.new" "$url" ||
        fail "Could not download $url. Let nodes reach it, or set kubeadm.downloads to a mirror."
    echo "${sum%% *}  $file.new" | sha256sum --check --status || fail "$url fails its checksum."
    chmod 755 "$file.new" && mv "$file.new" "$file"
    hash -r
}

packages=
has containerd || packages="$packages containerd"
has iptables || packages="$packages iptables"
[ -x /opt/cni/bin/loopback ] || packages="$packages containernetworking-plugins"
[ "$NVIDIA" = no ] || has nvidia-container-runtime || packages="$packages nvidia-container-toolkit"
[ -z "$packages" ] || install_packages $packages
fetch_program kubeadm version -o short
fetch_program kubelet --version

# Network plug-ins look for the standard programs here. They are copied, as some overwrite them.
[ -x /opt/cni/bin/loopback ] || { mkdir -p /opt/cni/bin && cp /usr/lib/cni/* /opt/cni/bin; }
swapoff -a
modprobe -a overlay br_netfilter
sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
# Docker, which GPU images have, drops whatever is forwarded for containers other than its own.
iptables -P FORWARD ACCEPT

# The config is replaced, because the one that comes with Docker turns off the kubelet's interface.
runtime=runc
[ "$NVIDIA" = no ] || runtime=$(command -v nvidia-container-runtime)
mkdir -p /etc/containerd
cat >/etc/containerd/config.toml <<CONFIG
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$PAUSE_IMAGE"
cni = {bin_dir = "/opt/cni/bin", conf_dir = "/etc/cni/net.d"}
registry = {config_path = "/etc/containerd/certs.d"}
CONFIG
# A pod gets its GPUs whether or not it names the RuntimeClass that NVIDIA's operator makes.
for name in runc nvidia; do
    cat >>/etc/containerd/config.toml <<CONFIG
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.$name]
runtime_type = "io.containerd.runc.v2"
options = {SystemdCgroup = true, BinaryName = "$runtime"}
CONFIG
done

# Home knows the node by this address, which over WireGuard is not that of its default route.
address=${BURSTLANE_NODE_ADDRESS:+--node-ip=$BURSTLANE_NODE_ADDRESS}
# The cluster's kubelet config may name systemd-resolved's file, which only some images have.
names=/run/systemd/resolve/resolv.conf
[ -e $names ] || names=/etc/resolv.conf
rm -rf /etc/systemd/system/kubelet.service.d /usr/lib/systemd/system/kubelet.service.d
cat >/etc/systemd/system/kubelet.service <<UNIT
[Unit]
Description=The kubelet of a node that burstlane has rented
After=containerd.service
StartLimitIntervalSec=0
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=$(command -v kubelet) --config=/var/lib/kubelet/config.yaml \\
    --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \\
    --kubeconfig=/etc/kubernetes/kubelet.conf \$KUBELET_KUBEADM_ARGS \\
    --cgroup-driver=systemd --resolv-conf=$names $address $BURSTLANE_KUBELET_ARGS
Restart=always
RestartSec=2
UNIT
systemctl daemon-reload
systemctl restart containerd

[ ! -e /etc/kubernetes/kubelet.conf ] || exec systemctl restart kubelet
# The token goes in a file, where no other user sees it.
config=$(mktemp)
trap 'rm -f "$config"' EXIT
cat >"$config" <<CONFIG
$JOIN_CONFIGURATION
CONFIG
kubeadm join --config "$config"
