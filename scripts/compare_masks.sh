#!/usr/bin/env bash
# Fail unless two output directories contain identical masks, voxel for voxel and with the same headers.
# usage: compare_masks.sh EXPECTED_DIRECTORY ACTUAL_DIRECTORY
set -euo pipefail
shopt -s inherit_errexit

list_mask_checksums() (
    cd "$1"
    find sub-* -name '*_desc-anomaly_mask.nii.gz' | sort | while read -r mask; do
        echo "$mask $(gzip -dc "$mask" | sha256sum)"
    done
)

expected=$(list_mask_checksums "$1")
actual=$(list_mask_checksums "$2")
[[ $expected ]] || { echo "There is no mask in $1" >&2; exit 1; }
diff <(echo "$expected") <(echo "$actual")
echo "$(wc -l <<<"$expected") masks are identical in $1 and $2"
