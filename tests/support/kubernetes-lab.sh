#!/usr/bin/env bash
# A real Kubernetes cluster with real pods and fake GPUs, in network namespaces that have no route
# out. Needs root, cgroup v1 and scripts/install-kubernetes.sh.
#
#   kubernetes-lab.sh up                     start a control plane with no nodes
#   kubernetes-lab.sh add-image NAME FOLDER  busybox and FOLDER's files, or --empty; for later nodes
#   kubernetes-lab.sh add-node NAME [GPUS [KUBELET_FLAG...]]
#   kubernetes-lab.sh boot NAME NETWORK CMD...   a machine in that network namespace, which runs CMD
#                                            and is no node until it runs `join NAME ADDRESS FLAG...`
#   kubernetes-lab.sh add-gpus NAME GPUS     for such a machine, in place of a device plugin
#   kubernetes-lab.sh kill-node NAME         cut a node's power: its pods die with it
#   kubernetes-lab.sh exec CMD...            run CMD in the lab's network, as the cluster's admin
#   kubernetes-lab.sh down                   stop everything and delete the state
#
#   LAB_DIR=/tmp/burstlane-lab               state and logs go in $LAB_DIR/k8s
#   LAB_HIDE=FOLDER:FOLDER                   for add-node: folders that the node can't see
#
# GPUs are counted, but no device reaches a pod. There is no DNS, no image pull and no Service but
# the API's. A node is not ready after 20 s of silence, and its pods are evicted 10 s later.
set -euo pipefail

SELF=$(realpath "$0")
LAB_DIR=$(realpath -m "${LAB_DIR:-/tmp/burstlane-lab}")
PREFIX=$(realpath -m "$(dirname "$SELF")/../../.tools/kubernetes")
STATE=$LAB_DIR/k8s
PKI=$STATE/pki
IMAGE=localhost/busybox:lab
NET=10.200 # control plane $NET.0.1; node N is $NET.0.N and its pods are $NET.N.0/24
PATH=$PATH:/usr/sbin:/sbin

die() { echo "kubernetes-lab: $*" >&2; exit 1; }
need_up() { running network || die "no lab is up in $STATE"; }
in_lab() { nsenter --net --target "$(pid_of network)" "$@"; }
kube() { in_lab "$PREFIX/bin/kubectl" --kubeconfig="$PKI/admin.conf" --cache-dir="$STATE/cache" "$@"; }

# wait_for WHAT CMD...: retry CMD for up to two minutes.
wait_for() {
  local what=$1 deadline=$((SECONDS + 120)); shift
  until "$@" &>/dev/null; do
    ((SECONDS < deadline)) || die "timed out waiting for $what; see $STATE/log"
    sleep 0.3
  done
}

# --- Processes. Each runs under its own init, so killing one pid kills all it started. ---

# start NAME CMD...: CMD must end in `unshare --pid --fork tini`.
start() {
  local name=$1 init cgroup; shift
  (
    for cgroup in $(cgroups_of "$name"); do echo "$BASHPID" >"$cgroup/cgroup.procs"; done
    cd / && exec env -i PATH="$PREFIX/bin:/usr/sbin:/usr/bin" LAB_DIR="$LAB_DIR" setsid "$@"
  ) </dev/null &>"$STATE/log/$name.log" &
  until init=$(pgrep -P $! -x tini); do
    kill -0 $! 2>/dev/null || die "$name did not start; see $STATE/log/$name.log"
  done
  echo "$init $(started_at "$init")" >"$STATE/pid/$name"
}
daemon() { start "$1" nsenter --net --target "$(pid_of network)" unshare --pid --fork tini -- "$@"; }

# A pid file also holds the start time, so a recycled pid is never mistaken for ours.
started_at() { cut -d' ' -f22 "/proc/$1/stat" 2>/dev/null; }
pid_of() { cut -d' ' -f1 "$STATE/pid/$1"; }
running() {
  local pid since
  [[ -f $STATE/pid/$1 ]] && read -r pid since <"$STATE/pid/$1" &&
    [[ -n $since && $(started_at "$pid") == "$since" ]]
}
stopped() { ! running "$1"; }
stop() {
  local cgroup
  if running "$1"; then kill -KILL "$(pid_of "$1")"; fi
  wait_for "$1 to stop" stopped "$1"
  for cgroup in $(cgroups_of "$1"); do
    # An add-node that was itself killed may have left no pid file.
    xargs -r kill -KILL 2>/dev/null <"$cgroup/cgroup.procs" || true
    [[ ! -d $cgroup ]] || wait_for "$cgroup to empty" find "$cgroup" -depth -type d -delete
  done
  rm -f "$STATE/pid/$1" "$STATE/cgroups/$1"
}

# A node's cgroups are children of the caller's, so the caller's limits still hold.
cgroups_of() { cat "$STATE/cgroups/$1" 2>/dev/null || true; }
make_cgroups() {
  local mount options controllers path dir
  while read -r mount options; do
    while IFS=: read -r _ controllers path; do
      [[ ,$options, == *,"$controllers",* ]] || continue
      dir=$mount${path%/}/burstlane-lab-$$-$1
      echo "$dir" >>"$STATE/cgroups/$1"
      mkdir "$dir"
      if [[ $controllers == *cpuset* ]]; then
        cat "$dir/../cpuset.cpus" >"$dir/cpuset.cpus"
        cat "$dir/../cpuset.mems" >"$dir/cpuset.mems"
      fi
    done <"/proc/$$/cgroup"
  done < <(findmnt -rn -t cgroup -o TARGET,FS-OPTIONS)
}

# --- Certificates, the image and node settings. ---

# identity NAME SUBJECT SERVER [ALT_NAMES]: write NAME.key, NAME.crt and the kubeconfig NAME.conf.
identity() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj "$2" \
    -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -keyout "$PKI/$1.key" -out "$PKI/$1.crt" \
    -addext basicConstraints=CA:FALSE -addext "subjectAltName=${4:-DNS:$1}" 2>>"$STATE/log/openssl.log"
  cat >"$PKI/$1.conf" <<CONF
apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
clusters: [{name: lab, cluster: {server: "https://$3", certificate-authority: $PKI/ca.crt}}]
users: [{name: lab, user: {client-certificate: $PKI/$1.crt, client-key: $PKI/$1.key}}]
CONF
}

# Busybox. Its default command sleeps, so it is also the pause image. /lib and /lib64
# point into /usr, so a pod that mounts the host's /usr can run the host's Python.
cmd_add_image() {
  local name=$1 dir=$STATE/image applet
  rm -rf "$dir"
  mkdir -p "$dir"/tree/{bin,etc,tmp,usr}
  chmod 1777 "$dir/tree/tmp"
  cp /bin/busybox "$dir/tree/bin/"
  for applet in $(busybox --list | grep -vx busybox); do ln -s busybox "$dir/tree/bin/$applet"; done
  ln -s usr/lib usr/lib64 "$dir/tree/"
  echo 'root:x:0:0::/tmp:/bin/sh' >"$dir/tree/etc/passwd"
  case ${2:-} in
    "") ;;
    --empty) rm -rf "${dir:?}"/tree/{bin,etc,lib,lib64,usr} ;;
    *) cp -a "$2"/* "$dir/tree/" ;;
  esac
  tar -C "$dir/tree" -cf "$dir/layer.tar" .
  cat >"$dir/config.json" <<CONF
{"os": "linux", "architecture": "$(dpkg --print-architecture)",
 "config": {"Env": ["PATH=/bin:/usr/bin"], "Cmd": ["/bin/sleep", "2147483647"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$dir/layer.tar" | cut -d' ' -f1)"]}}
CONF
  echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$name\"], \"Layers\": [\"layer.tar\"]}]" >"$dir/manifest.json"
  tar -C "$dir" -cf "$STATE/images/${name//[\/:]/-}.tar" manifest.json config.json layer.tar
}

write_node_config() {
  local name=$1 number=$2 dir=$STATE/node/$1
  mkdir -p "$dir"/{cni,lib,log,sysctl}
  echo "nameserver 127.0.0.1" >"$dir/resolv.conf" # nothing answers, so no image pull can start
  cat >"$dir/cni/lab.conflist" <<CONF
{"cniVersion": "0.4.0", "name": "lab", "plugins": [{"type": "ptp", "ipam":
  {"type": "host-local", "subnet": "$NET.$number.0/24", "routes": [{"dst": "$NET.0.0/16"}]}}]}
CONF
  cat >"$dir/containerd.toml" <<CONF
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.internal.v1.tracing", "io.containerd.tracing.processor.v1.otlp"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$IMAGE"
restrict_oom_score_adj = true # root may lack CAP_SYS_RESOURCE
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$dir/cni"}
CONF
  cat >"$dir/kubelet.yaml" <<CONF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: $PKI/ca.crt}}
tlsCertFile: $PKI/node-$name.crt
tlsPrivateKeyFile: $PKI/node-$name.key
protectKernelDefaults: true # fail rather than change a sysctl
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
makeIPTablesUtilChains: false
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
imageGCHighThresholdPercent: 100 # the image could never be pulled again
evictionHard: {memory.available: 100Mi} # a full host disk must not evict pods
nodeStatusUpdateFrequency: 2s
nodeLeaseDurationSeconds: 16
CONF
}

# Runs inside a new node's own namespaces: none of these mounts is visible to the host.
prepare_node() {
  local name=$1 hidden=$2 dir=$STATE/node/$1 cgroups mount options setting file
  hostname "$name"
  cgroups=$(findmnt -rn -t cgroup -o TARGET,FS-OPTIONS)
  umount --lazy /sys
  mount -t sysfs sysfs /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while read -r mount options; do # the node sees its own cgroups as the roots
    mkdir "$mount" && mount -t cgroup -o "$options" cgroup "$mount"
  done <<<"$cgroups"
  # The kubelet wants these host-wide settings. Show it plain files instead.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$dir/sysctl/${setting//\//.}
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
  done
  mount --bind "$dir/resolv.conf" /etc/resolv.conf
  mount --bind "$dir/lib" /var/lib
  mount --bind "$dir/log" /var/log
  mount -t tmpfs tmpfs /run
  for file in ${hidden//:/ }; do mount -t tmpfs tmpfs "$file"; done
  mount --make-rshared /
}

boot_node() {
  local name=$1 address=$2
  prepare_node "$name" "$3"
  wait_for "the node's network cable" ip link show eth0
  ip link set lo up
  ip address add "$address/24" dev eth0
  ip link set eth0 up
  ip route add "$NET.0.0/16" via "$NET.0.1"
  run_kubelet "$name" "$address" "${@:4}"
}

run_kubelet() {
  local name=$1 address=$2 dir=$STATE/node/$1 file
  sysctl -qw net.ipv4.ip_forward=1
  containerd --config="$dir/containerd.toml" &>"$dir/containerd.log" &
  wait_for containerd test -S /run/containerd/containerd.sock
  for file in "$STATE"/images/*.tar; do ctr --namespace=k8s.io images import "$file"; done
  exec kubelet --config="$dir/kubelet.yaml" --kubeconfig="$PKI/node-$name.conf" \
    --node-ip="$address" "${@:3}"
}

# node_ready NAME GPUS: Ready, with its GPUs, and no longer tainted as not ready.
node_ready() {
  local ready='{.status.conditions[?(@.type=="Ready")].status}' seen
  seen=$(kube get node "$1" -o jsonpath="$ready {.status.allocatable.nvidia\.com/gpu} {.spec.taints[*].key}")
  [[ $seen == "True $2 "* && $seen != *not-ready* && $seen != *unreachable* ]]
}

# --- Verbs. ---

cmd_up() {
  [[ -x $PREFIX/bin/kubelet ]] || die "run scripts/install-kubernetes.sh first"
  findmnt -t cgroup >/dev/null || die "needs cgroup v1"
  [[ $STATE =~ ^[[:alnum:]/._-]+$ && ! $STATE =~ ^/(run|var/lib|var/log)/ ]] ||
    die "LAB_DIR must be a plain path outside /run, /var/lib and /var/log"
  [[ ! -e $STATE ]] || die "$STATE exists; run down first"
  mkdir -p "$STATE"/{log,pid,cgroups,node,pki,images}
  chmod 700 "$STATE"
  echo "(control plane)" >"$STATE/nodes" # a node's line number is its number

  start network unshare --net --pid --fork tini -- sleep infinity
  in_lab sysctl -qw net.ipv4.ip_forward=1
  in_lab ip -batch - <<IP
link set lo up
link add lab0 address 02:00:00:00:00:01 up type bridge
address add $NET.0.1/24 dev lab0
address add $NET.255.1/32 dev lo
IP
  daemon etcd --data-dir="$STATE/etcd" --unsafe-no-fsync --logger=zap \
    --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379

  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=lab-ca \
    -addext keyUsage=keyCertSign -keyout "$PKI/ca.key" -out "$PKI/ca.crt" 2>>"$STATE/log/openssl.log"
  openssl ecparam -genkey -name prime256v1 -noout -out "$PKI/tokens.key"
  identity admin /O=system:masters/CN=admin 127.0.0.1
  identity api /CN=api 127.0.0.1 "IP:127.0.0.1,IP:$NET.0.1,IP:$NET.255.1"
  cmd_add_image "$IMAGE"
  start_api

  local common=(--kubeconfig="$PKI/admin.conf" --leader-elect=false --secure-port=0)
  daemon kube-scheduler "${common[@]}"
  daemon kube-controller-manager "${common[@]}" --root-ca-file="$PKI/ca.crt" \
    --service-account-private-key-file="$PKI/tokens.key" --flex-volume-plugin-dir="$STATE/flex" \
    --controllers='*,bootstrapsigner' \
    --cluster-signing-cert-file="$PKI/ca.crt" --cluster-signing-key-file="$PKI/ca.key" \
    --use-service-account-credentials --node-monitor-period=1s --node-monitor-grace-period=20s
  wait_for "the controllers" kube get serviceaccount/default configmap/kube-root-ca.crt
}

start_api() {
  # On port 443 at the first service address, so pods reach the API without kube-proxy.
  daemon kube-apiserver --etcd-servers=http://127.0.0.1:2379 --secure-port=443 \
    --advertise-address="$NET.0.1" --service-cluster-ip-range="$NET.255.0/24" \
    --tls-cert-file="$PKI/api.crt" --tls-private-key-file="$PKI/api.key" --client-ca-file="$PKI/ca.crt" \
    --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction \
    --enable-bootstrap-token-auth \
    --service-account-issuer=https://kubernetes.default.svc \
    --service-account-key-file="$PKI/tokens.key" --service-account-signing-key-file="$PKI/tokens.key" \
    --kubelet-client-certificate="$PKI/admin.crt" --kubelet-client-key="$PKI/admin.key" \
    --kubelet-certificate-authority="$PKI/ca.crt" --kubelet-preferred-address-types=InternalIP \
    --default-not-ready-toleration-seconds=10 --default-unreachable-toleration-seconds=10
  wait_for "the API server" kube get --raw /readyz
}

# make_node NAME: its files, identity and cgroups. Sets `number`.
make_node() {
  local name=$1
  [[ $name =~ ^[a-z]([a-z0-9-]{0,61}[a-z0-9])?$ ]] || die "give a node's NAME"
  need_up
  stopped "node-$name" || die "node $name is already running"
  stop "node-$name" # clears what a crashed node left
  grep -qx "$name" "$STATE/nodes" || echo "$name" >>"$STATE/nodes"
  number=$(grep -nx "$name" "$STATE/nodes" | cut -d: -f1)
  ((number < 255)) || die "out of node addresses"

  rm -rf --one-file-system "$STATE/node/$name"
  write_node_config "$name" "$number"
  identity "node-$name" "/O=system:nodes/CN=system:node:$name" "$NET.0.1" "IP:$NET.0.$number"
  make_cgroups "node-$name"
}

cmd_boot() {
  local number
  make_node "$1"
  start "node-$1" nsenter --net="$2" unshare --uts --ipc --cgroup --mount-proc --pid --fork tini -- \
    bash "$SELF" _boot-machine "$1" "${@:3}"
}

cmd_join() {
  [[ $(hostname) == "$1" && -e /lab/machine ]] || die "only a booted machine may run this"
  PATH=$PREFIX/bin:$PATH run_kubelet "$@" &>"$STATE/node/$1/kubelet.log" &
}

cmd_add_node() {
  local name=${1:-} gpus=${2:-2} number
  [[ $gpus =~ ^(0|[1-9][0-9]?)$ ]] || die "usage: add-node NAME [GPUS [KUBELET_FLAG...]]"
  make_node "$name"
  start "node-$name" unshare --net --uts --ipc --cgroup --mount-proc --pid --fork tini -- \
    bash "$SELF" _boot-node "$name" "$NET.0.$number" "${LAB_HIDE:-}" "${@:3}"
  in_lab ip link delete "node$number" 2>/dev/null || true
  in_lab ip -batch - <<IP
link add node$number master lab0 up type veth peer name eth0 netns $(pid_of "node-$name")
route replace $NET.$number.0/24 via $NET.0.$number
neighbour flush dev lab0
IP
  # Registering resets a returning node's GPUs, so advertise them only afterwards.
  wait_for "$name to register" grep -q "Successfully registered node" "$STATE/log/node-$name.log"
  cmd_add_gpus "$name" "$gpus"
}

cmd_add_gpus() {
  local name=$1 gpus=$2
  kube patch node "$name" --subresource=status --type=merge \
    -p "{\"status\": {\"capacity\": {\"nvidia.com/gpu\": \"$gpus\"}}}" >/dev/null
  wait_for "node $name" node_ready "$name" "$gpus"
}

cmd_kill_node() {
  stop "node-${1:?usage: kill-node NAME}"
}

cmd_exec() {
  (($#)) || die "usage: exec CMD..."
  need_up
  export KUBECONFIG=$PKI/admin.conf KUBECACHEDIR=$STATE/cache PATH=$PREFIX/bin:$PATH
  exec nsenter --net --target "$(pid_of network)" -- "$@"
}

cmd_down() {
  [[ -e $STATE ]] || return 0
  [[ -d $STATE/pid ]] || die "$STATE is not a lab's folder; leaving it alone"
  local file
  for file in "$STATE"/pid/* "$STATE"/cgroups/*; do stop "${file##*/}"; done
  rm -rf --one-file-system "$STATE"
}

case ${1:-} in
  up | add-image | add-node | boot | join | add-gpus | kill-node | exec | down)
    ((EUID == 0)) || die "needs root"
    "cmd_${1//-/_}" "${@:2}" ;;
  _boot-node)
    ((PPID == 1 && $$ == 2)) || die "only add-node may run this, in a node's namespaces"
    boot_node "${@:2}" ;;
  _boot-machine)
    ((PPID == 1 && $$ == 2)) || die "only boot may run this, in a node's namespaces"
    prepare_node "$2" ""
    exec "${@:3}" ;;
  *) sed -n '2,/^set /s/^# \?//p' "$0" >&2; exit 2 ;;
esac
