#!/bin/sh
# Slurm's Epilog: takes the job's id out of every mapping file.
# It always exits with 0, because any other status would drain the node.
PATH=/usr/bin:/bin
folder=${JOB_MAPPING_DIR:-/run/gpu-regime-jobs}

remove_job() (
    set -eu
    umask 022
    cd "$folder"
    exec 9>>.lock
    flock --wait 5 9
    for file in [0-9]* nvidia[0-9]*; do
        grep --no-messages --quiet --line-regexp "$SLURM_JOB_ID" "$file" || continue
        if grep --invert-match --line-regexp "$SLURM_JOB_ID" "$file" >.new; then
            mv .new "$file"
        else
            rm .new "$file"
        fi
    done
)

# Without the lock file, the prolog has written nothing here.
if [ -e "$folder/.lock" ]; then
    remove_job
    # Not `remove_job || ...`, inside which the shell would ignore `set -e`.
    # shellcheck disable=SC2181
    [ $? -eq 0 ] || logger --tag gpu-regime-epilog "cannot remove job $SLURM_JOB_ID from $folder"
fi
exit 0
