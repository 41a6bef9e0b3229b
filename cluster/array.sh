#!/usr/bin/env bash
# Submit a cohort to Slurm: the model, then one task for each subject, then the summary.
set -euo pipefail
if (($# < 4)); then
    echo "usage: $0 BIDS_DIR OUT_DIR {train|built-in|MODEL_DIR} NSAAD_COMMAND..." >&2
    exit 2
fi

# Symbolic links are not resolved: a container sees a directory only under the path that it was bound by.
get_absolute_path() {
    if [[ $1 == /* ]]; then echo "${1%/}"; else echo "$PWD/${1%/}"; fi
}

# submit_job NAME SBATCH_OPTION...: reads the job's command from standard input, and prints the job id.
submit_job() {
    { echo '#!/usr/bin/env bash'; cat; } |
        sbatch --parsable --job-name "nsaad-$1" --output "${output_directory//%/%%}/logs/slurm-$1-%j.out" \
            --kill-on-invalid-dep yes "${@:2}" | cut -d ';' -f 1
}

bids_directory=$(get_absolute_path "$1") output_directory=$(get_absolute_path "$2") model=$3
nsaad=("${@:4}" "$bids_directory" "$output_directory")
subjects=("$bids_directory"/sub-*/)
[[ -d ${subjects[0]} ]] || { echo "$bids_directory has no sub-* directory" >&2; exit 16; }
mkdir -p "$output_directory/logs"

group_dependency=()
if [[ $model == train ]]; then
    model=$output_directory/model
    group_job=$(submit_job group --cpus-per-task 2 --mem 4G --time 2:00:00 \
        <<<"${nsaad[*]@Q} group --model-dir ${model@Q}")
    group_dependency=(--dependency "afterok:$group_job")
elif [[ $model != built-in ]]; then
    [[ -f $model/model.json ]] || { echo "$model contains no model.json" >&2; exit 16; }
    model=$(get_absolute_path "$model")
fi

subjects=("${subjects[@]#"$bids_directory/"}")
array_job=$(submit_job participant --array "0-$((${#subjects[@]} - 1))" "${group_dependency[@]}" \
    --cpus-per-task 1 --mem 2G --time 0:30:00 <<JOB
subjects=(${subjects[*]@Q})
${nsaad[*]@Q} participant --model-dir ${model@Q} --participant-label "\${subjects[SLURM_ARRAY_TASK_ID]}"
JOB
)

# afterany, not afterok, so that the summary lists the scans of failed tasks as missing.
summary_job=$(submit_job summary --dependency "afterany:$array_job" --mem 2G --time 0:30:00 <<<"${nsaad[*]@Q} summary")
echo "Submitted ${#subjects[@]} subjects as job $array_job. When job $summary_job has ended, open $output_directory/summary.html"
