#!/bin/bash
# The first process of a test node. It replaces the host's file systems that container daemons write
# to, prints "ready", and exits at the end of its standard input or after an hour. The kernel then
# kills the node's other processes.
# Usage: init.sh INIT_PROGRAM, in the node's data directory.
set -euo pipefail
if [ $$ != 1 ]; then
    echo "expected to be PID 1 of new namespaces, but the PID is $$" >&2
    exit 1
fi

echo node > /proc/sys/kernel/hostname

# A new cgroup mount has the cgroup namespace's root as its own, so the host's cgroups are hidden.
cgroup_mounts=$(findmnt --raw --noheadings --submounts --output FSTYPE,TARGET,FS-OPTIONS /sys/fs/cgroup)
umount --recursive /sys/fs/cgroup
mount -t sysfs sysfs /sys
while read -r type target options; do
    mkdir -p "$target"
    case $type in
    tmpfs) mount -t tmpfs -o mode=755 tmpfs "$target" ;;
    cgroup) mount -t cgroup -o "${options/name=/none,name=}" cgroup "$target" ;;
    cgroup2) mount -t cgroup2 cgroup2 "$target" ;;
    esac
done <<< "$cgroup_mounts"

mount -t bpf bpf /sys/fs/bpf
mount -t tmpfs -o mode=755 tmpfs /run
mkdir etc etc-work
mount -t overlay -o "lowerdir=/etc,upperdir=$PWD/etc,workdir=$PWD/etc-work" overlay /etc
rm -f /etc/hosts /etc/resolv.conf
echo "127.0.0.1 localhost node" > /etc/hosts
echo "nameserver 192.0.2.53" > /etc/resolv.conf
for directory in var/lib var/log opt; do
    mkdir -p "$directory"
    mount --bind "$directory" "/$directory"
done

# No namespace covers these sysctls. The ones that kubelet and dockerd set become regular files with
# the values that they expect, and the others become read-only.
for directory in /proc/sys/{fs,kernel,vm}; do
    mount --bind -o ro "$directory" "$directory"
done
while read -r name value; do
    file=$(mktemp /run/sysctl.XXXXXX)
    echo "$value" > "$file"
    mount --bind "$file" "/proc/sys/$name"
done << 'END'
kernel/keys/root_maxbytes 25000000
kernel/keys/root_maxkeys 1000000
kernel/panic 10
kernel/panic_on_oops 1
vm/overcommit_memory 1
vm/panic_on_oom 0
END

# Containers need shared mounts. These are new peer groups, so no mount propagates to the host.
mount --make-rshared /
echo ready
exec "$1" -- timeout 1h cat
