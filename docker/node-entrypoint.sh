#!/bin/sh
# Makes a container fit to run containers, then runs its arguments. It changes only this container's mounts and cgroups.
set -eu

fail() {
  echo "error: $1" >&2
  exit 1
}

# With `bind`, only this container's view changes, and not the file system that it shares with the host.
make_writable() {
  mount -o remount,bind,rw "$1" ||
    fail "cannot make $1 writable: a node needs the cap_add and security_opt that docker-compose.yml gives it"
}

# Under cgroup v2, a cgroup can hand controllers to its children only while it holds no process itself.
delegate_controllers() {
  grep -qx '0::/' /proc/self/cgroup || fail "a node needs a cgroup namespace of its own (cgroup: private)"
  mkdir -p /sys/fs/cgroup/node
  move_processes
  read -r controllers </sys/fs/cgroup/cgroup.controllers || true
  for controller in $controllers; do
    tries=0
    # A health check may enter the top cgroup at any moment, or end while it is being moved.
    until echo "+$controller" 2>/dev/null >/sys/fs/cgroup/cgroup.subtree_control; do
      move_processes
      tries=$((tries + 1))
      [ "$tries" -lt 100 ] || fail "cannot enable the cgroup controller $controller for pods"
    done
  done
}

move_processes() {
  while read -r pid; do
    echo "$pid" 2>/dev/null >/sys/fs/cgroup/node/cgroup.procs || true
  done </sys/fs/cgroup/cgroup.procs
}

make_writable /proc/sys
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  make_writable /sys/fs/cgroup
  delegate_controllers
else
  for hierarchy in /sys/fs/cgroup/*; do
    [ -L "$hierarchy" ] || make_writable "$hierarchy"
  done
fi
# For volumes with a mountPropagation.
mount --make-rshared /

# containerd's shims are orphans by design, and something has to reap them.
exec tini -- "$@"
