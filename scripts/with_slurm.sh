#!/usr/bin/env bash
# Run a command on a real one-node Slurm cluster. Requires root and Debian's slurm-wlm and iproute2.
# The daemons run in private namespaces: they have only a loopback network, and exit with the command.
set -euo pipefail
if (($$ != 1)); then
    exec unshare --net --pid --uts --mount-proc --kill-child "$0" "$@"
fi

hostname localhost
ip link set lo up
# Slurm resolves no name on a machine whose only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
mount -t tmpfs -o mode=755 tmpfs /run
state_directory=/run/slurm
mkdir $state_directory

export SLURM_CONF=$state_directory/slurm.conf
cat >$SLURM_CONF <<CONF
ClusterName=one
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state_directory/munge.socket
StateSaveLocation=$state_directory/controller
SlurmdSpoolDir=$state_directory/node
SlurmctldLogFile=$state_directory/controller.log
SlurmdLogFile=$state_directory/node.log
SlurmctldPidFile=$state_directory/controller.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=4096
PartitionName=all Nodes=localhost Default=YES State=UP
CONF

mungekey --keyfile $state_directory/munge.key
munged --key-file $state_directory/munge.key --socket $state_directory/munge.socket \
    --pid-file $state_directory/munge.pid --log-file $state_directory/munge.log --seed-file $state_directory/munge.seed
slurmctld
slurmd
if ! timeout 60 sh -c 'until [ "$(sinfo --noheader --format %T)" = idle ]; do sleep 1; done'; then
    tail $state_directory/*.log
    exit 1
fi
"$@"
