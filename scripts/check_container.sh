#!/usr/bin/env bash
# Run the image as a cluster would: read-only root and input, no network, no home, and an unknown user.
# Its masks must equal those of the `nsaad` on PATH, for a synthetic cohort and for DATASET with the built-in model.
#
# usage: check_container.sh NEW_DIRECTORY IMAGE [DATASET]
# An IMAGE that ends in .sif runs under Apptainer, and any other under $ENGINE with $RUN_FLAGS.
# With TARGET=all-engines, elastix and ANTs are run too.
set -euo pipefail
script_directory=$(realpath "$(dirname "$0")")
directory=$(realpath -m "$1") image=$2 dataset=${3:+$(realpath -e "$3")}
read -ra run_command <<<"${ENGINE:-docker} run ${RUN_FLAGS-}"
mkdir "$directory"
mkdir -m 777 "$directory/inside"

# Variables that a user's shell may set. Each of them makes a run fail unless the image clears it.
mkdir "$directory/packages"
echo 'raise SystemExit("a package of the host was imported")' >"$directory/packages/numpy.py"
host_variables=(PYTHONPATH=/packages PYTHONHOME=/nowhere NUMBA_CPU_NAME=none NUMBA_CACHE_DIR=/nowhere)

# run_in_container BIDS_DIR PROGRAM ARGUMENT...: an empty PROGRAM selects the entry point.
run_in_container() {
    local mounts=("$1:/bids:ro" "$directory/packages:/packages:ro" "$directory/inside:/out") program=$2
    shift 2
    if [[ $image == *.sif ]]; then
        local action=${program:+exec}
        env "${host_variables[@]}" apptainer "${action:-run}" --userns --net --network none \
            --no-mount home,tmp,cwd --pwd / "${mounts[@]/#/--bind=}" "$image" ${program:+"$program"} "$@"
    else
        "${run_command[@]}" --rm --read-only --network none --user 1234 "${mounts[@]/#/--volume=}" \
            --env HOME= "${host_variables[@]/#/--env=}" ${program:+--entrypoint "$program"} "$image" "$@"
    fi
}

"$script_directory/create_small_cohort.sh" "$directory/outside"
bids_directory=$directory/outside/bids
# The caller must be able to remove the unknown user's files afterwards.
trap 'run_in_container "$bids_directory" sh -c "chmod -R a+rwX /out/*"' EXIT
for command in "group --false-alarm-rate 0.5" participant summary; do
    read -ra arguments <<<"$command"
    nsaad "$bids_directory" "$directory/outside/out" "${arguments[@]}"
    run_in_container "$bids_directory" "" /bids /out/demo "${arguments[@]}" --work-dir /out/work
done
"$script_directory/compare_masks.sh" "$directory/outside/out" "$directory/inside/demo"

# The published methods import libraries that the default method does not, so they test the pruned environment.
run_in_container "$bids_directory" nsaad /bids /out/saad group --method saad --registration affine --work-dir /out/work

# The pruned environment must still provide every module that the package imports, lazily or not.
run_in_container "$bids_directory" nsaad-python -c '
import importlib, pathlib, pkgutil, nsaad_bids.execution.numba_cache
nsaad_bids.execution.numba_cache.configure_numba_cache(pathlib.Path("/out/work"))
for module in pkgutil.walk_packages(nsaad_bids.__path__, "nsaad_bids."):
    if not module.name.endswith(("autoencoder", "elastix", "ants", "ants_program")):
        namespace = importlib.import_module(module.name)
        [getattr(namespace, name) for name in dir(namespace)]'

if [[ ${TARGET-} == all-engines ]]; then
    for engine in elastix ants; do
        run_in_container "$bids_directory" nsaad /bids "/out/$engine" group --engine $engine --registration affine \
            --false-alarm-rate 0.5 --nprocs 1 --work-dir /out/work
    done
fi

if [[ $dataset ]]; then
    nsaad "$dataset" "$directory/outside/dataset" participant
    run_in_container "$dataset" "" /bids /out/dataset participant --work-dir /out/work
    "$script_directory/compare_masks.sh" "$directory/outside/dataset" "$directory/inside/dataset"
fi

# A kernel compiled during these runs would have changed their copy of the image's kernel cache.
run_in_container "$bids_directory" sh -c 'diff -r /opt/nsaad/kernels /out/work/kernels-*'
echo "$image passed"
