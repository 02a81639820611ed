#!/bin/sh
# Slurm's Prolog: adds the job's id to the mapping file of each of its GPUs.
# It always exits with 0, because any other status would drain the node.
slurm=${SLURM_PREFIX:-/opt/slurm}
export LC_ALL=C PATH="/usr/bin:/bin:/usr/sbin:/usr/local/bin:/usr/local/sbin:$slurm/bin:$slurm/sbin"
folder=${JOB_MAPPING_DIR:-/run/gpu-regime-jobs}
cards=${NVIDIA_PROC_DIR:-/proc/driver/nvidia}

# Prints the GPUs' device files in the order in which SLURM_JOB_GPUS counts them. That is the order
# of nvidia-smi only under AutoDetect=nvml.
device_files() {
    timeout 10 slurmd -G ${SLURMD_NODENAME:+-N "$SLURMD_NODENAME"} 2>&1 |
        sed -n 's/.*Gres Name=gpu .* File=\([^ ]*\).*/\1/p' |
        while read -r files; do scontrol show hostnames "$files"; done
}

# Prints the index of the GPU with this minor number. nvidia-smi counts in the order of PCI
# addresses, as these folders are named. Without them, the exporter finds the GPU by its device file.
name_of_minor() {
    index=$(timeout 5 grep -shE '^(Device Minor|GPU Excluded):' "$cards"/gpus/*/information |
        awk -v minor="$1" '/^Device/ { if ($3 == minor) print n + 0; n++ } /Yes/ { n-- }')
    echo "${index:-nvidia$1}"
}

add_job() (
    set -eu
    # Slurm numbers MIG instances along with whole GPUs, so its numbers would name the wrong ones.
    for instance in "$cards"/capabilities/gpu*/mig/gi*; do
        [ ! -e "$instance" ] || return 0
    done
    files=$(device_files)
    if [ -z "$files" ]; then
        logger --tag gpu-regime-prolog "slurmd -G lists no GPU: set SLURM_PREFIX" || true
        # Slurm's numbers can still be trusted where each GPU's minor number is its index.
        for minor in $(seq 0 15); do
            case $(name_of_minor "$minor") in "$minor" | nvidia*) ;; *) return 1 ;; esac
        done
    fi
    umask 022
    mkdir -p "$folder"
    cd "$folder"
    # Only root may open the lock, so that no user can hold up a job's start.
    (umask 077 && : >>.lock)
    exec 9>>.lock
    flock --wait 5 9
    IFS=,
    for gpu in $SLURM_JOB_GPUS; do
        case $gpu in '' | *[!0-9]*) continue ;; esac
        file=$(echo "$files" | sed -n "$((gpu + 1))p")
        case $file in */nvidia[0-9]*) gpu=$(name_of_minor "${file##*/nvidia}") ;; esac
        # Written aside and renamed, so that no reader sees half a file.
        { grep --no-messages --invert-match --line-regexp "$SLURM_JOB_ID" "$gpu" || true; } >.new
        echo "$SLURM_JOB_ID" >>.new
        mv .new "$gpu"
    done
)

if [ -n "${SLURM_JOB_GPUS:-}" ]; then
    add_job
    # Not `add_job || ...`, inside which the shell would ignore `set -e`.
    # shellcheck disable=SC2181
    [ $? -eq 0 ] || logger --tag gpu-regime-prolog "cannot add job $SLURM_JOB_ID to $folder"
fi
exit 0
