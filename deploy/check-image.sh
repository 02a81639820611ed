#!/usr/bin/env bash
# Builds the image with buildah, runs its own entry point as its own user, and reads /metrics.
#
#   BASE=IMAGE        build on this image instead of the Dockerfile's default
#   BASE=debootstrap  make a Debian base here, where no image can be pulled (needs root)
#   IMAGE=NAME        what to call the result (default: localhost/gpu-regime:check)
set -euo pipefail
cd "$(dirname "$0")/.."

image=${IMAGE:-localhost/gpu-regime:check}
base=${BASE:-}
# These work inside a container too, as in CI.
export BUILDAH_ISOLATION=${BUILDAH_ISOLATION:-chroot} STORAGE_DRIVER=${STORAGE_DRIVER:-vfs}

work=$(mktemp -d)
containers=()
server=
clean_up() {
    if [[ -n $server ]]; then
        kill -- "-$server" 2>/dev/null || true
        wait "$server" || true
    fi
    for container in "${containers[@]}"; do buildah rm "$container" >/dev/null; done
    rm -rf --one-file-system "$work"
}
trap clean_up EXIT

if [[ $base == debootstrap ]]; then
    base=localhost/gpu-regime-base:bookworm
    if ! buildah inspect --type image "$base" >/dev/null 2>&1; then
        debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates \
            bookworm "$work/root" >/dev/null
        rm -rf "$work"/root/var/cache/apt/* "$work"/root/var/lib/apt/lists/*
        containers+=("$(buildah from scratch)")
        buildah add --quiet "${containers[-1]}" "$work/root" / >/dev/null
        buildah commit --quiet "${containers[-1]}" "$base" >/dev/null
    fi
fi

options=(--file deploy/Dockerfile --tag "$image")
if [[ -n $base ]]; then options+=(--build-arg "BASE=$base"); fi
# Behind a package mirror with its own CA, pip must trust what this machine's pip trusts.
if [[ -n ${PIP_CERT:-} ]]; then
    printf '[global]\ncert = /run/pip-ca.crt\n' >"$work/pip.conf"
    options+=(--volume "$PIP_CERT:/run/pip-ca.crt:ro" --volume "$work/pip.conf:/etc/pip.conf:ro")
fi
buildah build "${options[@]}" .

containers+=("$(buildah from --pull-never "$image")")
container=${containers[-1]}
read -ra command <<<"$(buildah inspect --type image --format \
    '{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}{{range .OCIv1.Config.Cmd}}{{.}} {{end}}' "$image")"

# serves PATTERN [FLAG...]: /metrics comes to have a line that matches.
serves() {
    local pattern=$1 port
    shift
    port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
    setsid buildah run --network host --cap-drop all "$container" -- \
        "${command[@]}" --listen "127.0.0.1:$port" "$@" </dev/null >"$work/log" 2>&1 &
    server=$!
    for _ in $(seq 120); do
        if curl --silent --fail --noproxy '*' --output "$work/metrics" "http://127.0.0.1:$port/metrics" &&
            grep --max-count 1 --extended-regexp "$pattern" "$work/metrics"; then
            kill -- "-$server"
            wait "$server" || true
            server=
            return
        fi
        sleep 0.5
    done
    cat "$work/log" >&2
    echo "$image served no line like $pattern" >&2
    exit 1
}

serves '^gpu_regime_state\{.*regime="memory".*\} 1' --demo
serves '^gpu_regime_source_up\{source="nvml"\}'
echo "$image serves /metrics"
