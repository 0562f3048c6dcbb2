#!/usr/bin/env bash
# Builds the Pingora example, puts it in front of a file server on loopback and checks its answers.
# Needs cmake, curl and python3.
set -euo pipefail
cd "$(dirname "$0")"
cargo build --locked --target-dir target

source ../../tests/http/expect.sh

echo hello >"$dir/index.html"
upstream=$(free_port)
start "$upstream" python3 -m http.server --bind 127.0.0.1 --directory "$dir" "$upstream"
proxy=$(free_port)
start "$proxy" target/debug/dripgate-pingora --listen "127.0.0.1:$proxy" \
    --upstream "127.0.0.1:$upstream" --quota '1/h burst 2' --trust 127.0.0.1
url=http://127.0.0.1:$proxy/

expect 192.0.2.1 "$url" -- 'HTTP/1.. 200 OK' hello 'x-ratelimit-limit: 2' 'x-ratelimit-remaining: 1'
expect 192.0.2.1 "$url" -- 'HTTP/1.. 200 OK' 'x-ratelimit-remaining: 0' 'x-ratelimit-reset: 3[56]..'
expect 192.0.2.1 "$url" -- 'HTTP/1.1 429 .*' 'rate limit exceeded' 'content-length: 19' \
    'retry-after: 3[56]..'
# A refusal keeps the connection, with or without a body.
for flag in --get --head; do
    expect 192.0.2.1 "$flag" -w '\nconnects: %{num_connects}\n' "$url" "$url" -- 'connects: 0'
done
expect 192.0.2.1 -X POST -H 'content-type: application/grpc' "$url" -- 'HTTP/1.1 200 OK' 'grpc-status: 8'
expect 192.0.2.2 "$url" -- 'HTTP/1.. 200 OK' 'x-ratelimit-remaining: 1'

served=$(grep -c '"GET / ' "$dir/$upstream.log")
[[ $served == 3 ]] || fail "the upstream served $served requests, not 3"
echo "pingora example: ok"
