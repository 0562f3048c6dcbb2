# Helpers for the scripts that test the examples over loopback. Source it from bash.

dir=$(mktemp -d)
pids=()
# Pingora drains for minutes on SIGTERM.
trap 'kill -KILL "${pids[@]}" 2>/dev/null || true; rm -rf "$dir"' EXIT

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

free_port() {
    python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

# start PORT COMMAND...: runs a server, with its output in $dir/PORT.log, and waits for it to listen.
start() {
    local port=$1
    shift
    "$@" &>"$dir/$port.log" &
    pids+=($!)
    disown
    for _ in $(seq 300); do
        (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null && return
        sleep 0.1
    done
    fail "$1 does not listen on port $port:" "$(<"$dir/$port.log")"
}

# expect CLIENT CURL_ARGS... -- PATTERN...: each pattern must match a whole line of the answer.
expect() {
    local client=$1 args=() answer pattern
    shift
    while [[ $1 != -- ]]; do args+=("$1") && shift; done
    shift
    answer=$(curl -sSi --noproxy '*' -m 20 -H "X-Forwarded-For: $client" "${args[@]}" | tr -d '\r')
    for pattern in "$@"; do
        grep -Eqix "$pattern" <<<"$answer" || fail "no line matches \"$pattern\" in:" "$answer"
    done
}
