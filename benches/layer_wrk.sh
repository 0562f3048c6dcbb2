#!/usr/bin/env bash
# The throughput of axum on loopback under wrk: bare, behind dripgate and behind tower_governor.
#
#     benches/layer_wrk.sh [ROUNDS] [SECONDS]
#
# The server has one thread and wrk has another. Each turn starts a new server, since two processes
# of one program can differ by a few percent. A share is the median over the rounds of a rate divided
# by the bare server's in the same round. BIN names a `layer` benchmark that is already built.
set -euo pipefail
cd "$(dirname "$0")/.."
rounds=${1:-9} seconds=${2:-1}
bin=${BIN:-$(cargo bench --no-run --features tower --bench layer 2>&1 | sed -n 's/.*Executable.*(\(.*\))/\1/p')}

# `headers` adds constant headers and limits nothing. `-around` wraps the router, not each route.
layers=(none headers dripgate governor dripgate-around governor-around)

rate() (
    exec {output}< <(exec "$bin" serve "$1")
    trap "kill $!" EXIT
    read -r -u "$output" url
    wrk -t1 -c64 -d"$seconds"s "$url" | awk '
        /Non-2xx|Socket errors/ { print > "/dev/stderr"; exit 1 }
        /Requests\/sec/ { print $2 }'
)

table=
for ((round = 0; round < rounds; round++)); do
    rates=()
    for turn in "${!layers[@]}"; do
        server=$(((round + turn) % ${#layers[@]}))
        rates[server]=$(rate "${layers[server]}")
    done
    table+="${rates[*]}"$'\n'
done

# The median of an awk expression over the rounds, with its quartiles.
spread() {
    printf %s "$table" | awk "{ print $1 }" | sort -g | awk '
        { v[NR - 1] = $1 }
        END { printf "%.1f (%.1f to %.1f)", v[int(NR / 2)], v[int(NR / 4)], v[int(3 * NR / 4)] }'
}

for column in $(seq ${#layers[@]}); do
    printf '%-16s thousand requests/s: %s   %% of bare: %s\n' "${layers[column - 1]}" \
        "$(spread "\$$column / 1000")" "$(spread "100 * \$$column / \$1")"
done
