#!/usr/bin/env bash
# Installs the system packages that the test hosts and the browser test need, if they are missing.
set -euo pipefail

missing=()
command -v ip >/dev/null || missing+=(iproute2)
command -v ssh >/dev/null || missing+=(openssh-client)
[[ -x /usr/sbin/sshd ]] || missing+=(openssh-server)
command -v git >/dev/null || missing+=(git)
command -v java >/dev/null || missing+=(default-jre-headless)
[[ -x /usr/sbin/slurmctld ]] || missing+=(slurmctld)
[[ -x /usr/sbin/slurmd ]] || missing+=(slurmd)
[[ -x /usr/bin/sbatch ]] || missing+=(slurm-client)
[[ -x /usr/sbin/munged ]] || missing+=(munge)
[[ -x /usr/sbin/dockerd || -x /usr/bin/dockerd ]] || missing+=(docker.io)
[[ -x /usr/bin/containerd ]] || missing+=(containerd)
[[ -x /usr/sbin/runc || -x /usr/bin/runc ]] || missing+=(runc)
[[ -x /usr/lib/cni/bridge ]] || missing+=(containernetworking-plugins)
[[ -x /usr/sbin/iptables ]] || missing+=(iptables)
[[ -x /usr/bin/etcd ]] || missing+=(etcd-server)
[[ -x /usr/bin/openssl ]] || missing+=(openssl)
compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || missing+=(postgresql)
command -v chromium >/dev/null || missing+=(chromium)
if ((${#missing[@]})); then
  # The lab starts its own daemons. This file keeps apt from starting the machine's.
  policy=/usr/sbin/policy-rc.d
  if [[ ! -e $policy ]]; then
    trap 'rm -f $policy' EXIT
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod +x $policy
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
fi
