#!/usr/bin/env bash
# The throughput of axum on loopback under wrk: bare, behind dripgate and behind tower_governor.
#
#     benches/layer_wrk.sh [ROUNDS] [SECONDS]
#
# Each server has one thread and wrk has another. The servers take turns, and a share is the median
# over the rounds of its rate divided by the bare server's in the same round. BIN names a `layer`
# benchmark that is already built.
set -euo pipefail
cd "$(dirname "$0")/.."
rounds=${1:-15} seconds=${2:-1}
bin=${BIN:-$(cargo bench --no-run --features tower --bench layer 2>&1 | sed -n 's/.*Executable.*(\(.*\))/\1/p')}

layers=(none dripgate governor) urls=() pids=()
trap 'kill "${pids[@]}"' EXIT
for layer in "${layers[@]}"; do
    exec {output}< <(exec "$bin" serve "$layer")
    pids+=($!)
    read -r -u "$output" url
    urls+=("$url")
done

rate() {
    wrk -t1 -c64 -d"$seconds"s "$1" | awk '
        /Non-2xx|Socket errors/ { print > "/dev/stderr"; exit 1 }
        /Requests\/sec/ { print $2 }'
}

table=
for ((round = 0; round < rounds; round++)); do
    rates=()
    for turn in 0 1 2; do
        server=$(((round + turn) % 3))
        rates[server]=$(rate "${urls[server]}")
    done
    table+="${rates[*]}"$'\n'
done

# The median of an awk expression over the rounds, with its quartiles.
spread() {
    printf %s "$table" | awk "{ print $1 }" | sort -g | awk '
        { v[NR - 1] = $1 }
        END { printf "%.1f (%.1f to %.1f)", v[int(NR / 2)], v[int(NR / 4)], v[int(3 * NR / 4)] }'
}

for column in 1 2 3; do
    printf '%-9s thousand requests/s: %s   %% of bare: %s\n' "${layers[column - 1]}" \
        "$(spread "\$$column / 1000")" "$(spread "100 * \$$column / \$1")"
done
