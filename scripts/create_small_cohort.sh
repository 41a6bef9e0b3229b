#!/usr/bin/env bash
# Create the demo dataset in DIRECTORY/bids, reduced to three controls and the patients `left` and `right`.
# Train on it with --false-alarm-rate 0.5. usage: create_small_cohort.sh DIRECTORY
set -euo pipefail
nsaad-demo --dataset-only "$1"
cd "$1/bids"
subjects='sub-(control0[123]|left|right)'
find . -maxdepth 1 -regextype posix-extended -name 'sub-*' ! -regex "./$subjects" -exec rm -r {} +
sed -Ei "1b; /^$subjects\t/!d" participants.tsv
