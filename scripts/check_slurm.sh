#!/usr/bin/env bash
# Run a synthetic cohort on Slurm as an array job and with the plugin, and compare the masks with a local run's.
# Run it under with_slurm.sh. usage: check_slurm.sh NEW_DIRECTORY
set -euo pipefail
repository=$(realpath "$(dirname "$0")/..")
mkdir "$1"
cd "$1"
set -x

wait_for_jobs() {
    timeout 900 sh -c 'while [ -n "$(squeue --noheader)" ]; do sleep 1; done'
}

"$repository/scripts/create_small_cohort.sh" local
nsaad local/bids local/out group --false-alarm-rate 0.5
nsaad local/bids local/out participant
# array.sh passes no options to the group level, and three controls do not support the default rate.
cat >nsaad-small <<'SCRIPT'
#!/bin/sh
[ "$3" = group ] && set -- "$@" --false-alarm-rate 0.5
exec nsaad "$@"
SCRIPT
chmod +x nsaad-small

# One task is cancelled while it waits for the model. Tasks follow the subjects' order, so this is sub-left.
"$repository/cluster/array.sh" local/bids array train ./nsaad-small
scancel "$(squeue --noheader --name nsaad-participant --format %F)_3"
wait_for_jobs
test "$(awk -F '\t' '/\tmissing\t/ { print $1 }' array/summary.tsv)" = sub-left

"$repository/cluster/array.sh" local/bids array array/model nsaad
wait_for_jobs
test "$(grep -c missing array/summary.tsv)" = 0
"$repository/scripts/compare_masks.sh" local/out array

# With no controls there is no model, so no participant job may run.
cp -R local/bids no-controls
sed -i 's/\tcontrol/\tpatient/' no-controls/participants.tsv
"$repository/cluster/array.sh" no-controls untrained train nsaad
wait_for_jobs
test -z "$(find untrained -name 'sub-*' -o -name 'slurm-participant-*')"

for level in group participant; do
    ./nsaad-small local/bids plugin $level --use-plugin "$repository/cluster/slurm.yml"
done
scontrol show jobs --oneliner | grep -c 'JobName=nsaad-scan_.*JobState=COMPLETED'
"$repository/scripts/compare_masks.sh" local/out plugin

run_two_scans() {
    nsaad local/bids "$1" participant --model-dir local/out/model --participant-label left right --use-plugin "$2"
}

# A rejected submission ends the run with Slurm's message.
printf 'plugin: SLURM\nplugin_args: {sbatch_args: --partition=absent}\n' >rejected.yml
run_two_scans rejected rejected.yml 2>rejected.log && status=0 || status=$?
test "$status" = 2
grep 'invalid partition' rejected.log

# A cancelled job fails only its own scan, and a job that waits while squeue times out still succeeds.
scontrol update PartitionName=all State=DOWN
run_two_scans cancelled "$repository/cluster/slurm.yml" 2>cancelled.log &
timeout 60 sh -c 'until [ "$(squeue --noheader | wc -l)" = 2 ]; do sleep 0.5; done'
scancel --name nsaad-scan_0
controller_pid=$(cat /run/slurm/controller.pid)
kill -STOP "$controller_pid"
timeout 180 sh -c 'until grep "squeue failed" cancelled.log; do sleep 1; done'
kill -CONT "$controller_pid"
scontrol update PartitionName=all State=UP
wait $! && status=0 || status=$?
test "$status" = 65
grep '"Status": "failed"' cancelled/sub-left/anat/*_desc-anomaly_mask.json
grep '"Status": "ok"' cancelled/sub-right/anat/*_desc-anomaly_mask.json
ls cancelled/logs/slurm-scan_1-*.out
