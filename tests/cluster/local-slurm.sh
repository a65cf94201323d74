#!/usr/bin/env bash
# A real one-node SLURM cluster for tests (Debian, as root; no sacct).
# Its CPUs, memory and two GPUs are pretended, so that jobs sized for a cluster start on any machine.
#
#   local-slurm.sh install             only install SLURM's packages, if they are missing
#   local-slurm.sh start DIR           install SLURM if missing, start it, keep its state in DIR
#   eval "$(local-slurm.sh env DIR)"   point sbatch, srun and squeue at it
#   local-slurm.sh stop DIR            cancel its jobs and stop its daemons
set -euo pipefail

die() { echo "local-slurm: $*" >&2; exit 1; }
[[ $* == install || ($# == 2 && $1 =~ ^(start|env|stop)$ && -n $2) ]] ||
    die "usage: $0 install | start DIR | env DIR | stop DIR"
export PATH=$PATH:/usr/sbin
if [[ $1 != install ]]; then
    dir=$(realpath -m -- "$2")
    [[ $dir =~ ^[[:alnum:]/._+-]{2,90}$ ]] || die "DIR must be at most 90 of A-Z a-z 0-9 / . _ + -"
    export SLURM_CONF=$dir/slurm.conf
fi

# retry SECONDS COMMAND...
retry() {
    local end=$((SECONDS + $1))
    until "${@:2}"; do ((SECONDS < end)) || return 1; sleep 0.2; done
}
# A stale pid file may name another process, so its command line must mention DIR too.
alive() { grep -qsaF "$dir/" "/proc/$(cat "$dir/$1.pid" 2>/dev/null || echo none)/cmdline"; }
gone() { ! alive "$1"; }
idle() { [[ $(sinfo -h -p main -o %t 2>/dev/null) == idle ]]; }
drained() { [[ -z $(squeue -h -o %i 2>/dev/null) ]]; }

install_packages() (
    hash munged slurmctld slurmd sbatch ss 2>/dev/null && return
    if [[ ! -e /usr/sbin/policy-rc.d ]]; then # keeps the packages from starting their services
        trap 'rm -f /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
        chmod +x /usr/sbin/policy-rc.d
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=120 slurmctld slurmd slurm-client munge iproute2 >/dev/null
)

configure() {
    local host port
    host=$(uname -n)
    while port=$((20000 + RANDOM % 10000))
        [[ -n $(ss -Htan "sport = :$port or sport = :$((port + 1))") ]]; do :; done
    mkdir -p "$dir"/{state,spool}
    [[ -s $dir/munge.key ]] || (umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")
    for gpu in 0 1; do ln -sf /dev/null "$dir/gpu$gpu"; done
    echo "Name=gpu File=$dir/gpu[0-1]" >"$dir/gres.conf"
    cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=${host%%.*}(127.0.0.1)
SlurmctldPort=$port
SlurmdPort=$((port + 1))
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$dir/munge.sock,cred_expire=5
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=256
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=2
SlurmdParameters=config_overrides
ReturnToService=2
JobRequeue=1
KillWait=15
MinJobAge=600
GresTypes=gpu
NodeName=local NodeHostname=${host%%.*} NodeAddr=127.0.0.1 CPUs=16 RealMemory=256000 \
Gres=gpu:2 Features=fast
PartitionName=main Nodes=local Default=YES MaxTime=INFINITE State=UP
PartitionName=gpu Nodes=local MaxTime=INFINITE State=UP
PartitionName=small Nodes=local MaxCPUsPerNode=2 MaxMemPerNode=150 MaxTime=100 State=UP
CONF
}

stop() {
    if alive munged && alive slurmctld; then
        scancel --user=root || true
        if alive slurmd; then retry 30 drained || echo "local-slurm: jobs are left" >&2; fi
    fi
    for daemon in slurmd slurmctld munged; do
        if alive $daemon; then
            kill "$(<"$dir/$daemon.pid")"
            retry 15 gone $daemon || kill -KILL "$(<"$dir/$daemon.pid")"
        fi
        rm -f "$dir/$daemon.pid"
    done
}

start() {
    if alive munged && alive slurmctld && alive slurmd; then return; fi
    # SLURM listens where the host name resolves to, so give it a private name if need be.
    # In that case srun works only inside a batch job.
    if [[ $(getent ahostsv4 "$(uname -n)") != 127.0.0.1\ * ]]; then
        if [[ $(uname -n) == localhost ]] || ! unshare --uts true; then
            die "the host name must resolve to 127.0.0.1"
        fi
        exec unshare --uts bash -c 'hostname localhost && exec bash "$@"' - "$0" start "$dir"
    fi
    stop
    install_packages
    configure
    trap 'tail -n 15 "$dir"/*.log >&2 || true; stop' EXIT
    # --force: munged otherwise objects to the permissions of DIR's parents.
    munged --force --socket="$dir/munge.sock" --key-file="$dir/munge.key" \
        --pid-file="$dir/munged.pid" --log-file="$dir/munged.log" --seed-file="$dir/munged.seed"
    slurmctld -c -f "$SLURM_CONF"
    slurmd -c -N local -f "$SLURM_CONF"
    retry 60 idle || die "the node did not become idle"
    trap - EXIT
}

[[ $1 == env || $EUID == 0 ]] || die "$1 needs root"
case $1 in
    install) install_packages ;;
    start) start ;;
    stop) stop ;;
    env)
        [[ -f $SLURM_CONF ]] || die "no cluster in $dir"
        printf 'export SLURM_CONF=%q\n' "$SLURM_CONF"
        ;;
esac
