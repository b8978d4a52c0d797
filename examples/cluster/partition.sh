#!/bin/sh
# Three hosts ping each other with rdma-core's stock tool, and one is cut off in mid-transfer. Run it with:
#
#	roce exec --require-traffic --kill-leftovers -- examples/cluster/partition.sh
set -eu
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"

# start NAME starts a host. It runs each line that is written to NAME.in, and adds what that prints to NAME.out.
start() {
	mkfifo "$1.in"
	roce exec -- sh -c 'echo "$ROCE_DEVICE" >"$1.device"; while read -r line; do eval "$line" & done <>"$1.in"' - "$1" >"$1.out" 2>&1 &
	await test -s "$1.device"
}

# await waits for a command to succeed, for up to 20 s.
await() {
	for _ in $(seq 400); do
		"$@" && return
		sleep 0.05
	done
	echo "gave up on: $*" >&2
	tail ./*.out >&2
	exit 1
}

# ping FROM TO ROUNDS. The tool's two ends first meet at a TCP port of the machine, which faults do not touch.
port=$((20000 + $$ % 1000 * 10))
ping() {
	port=$((port + 1))
	echo "ibv_rc_pingpong -g 1 -e -p $port -n $3" >"$2.in"
	await grep -qs ":$(printf %04X $port) [0:]* 0A" /proc/net/tcp /proc/net/tcp6
	echo "ibv_rc_pingpong -g 1 -e -p $port -n $3 localhost" >"$1.in"
}

is_busy() { roce status | grep -A1 "^$(cat "$1.device") " | grep -q 'state RTS.* sent [0-9]\{3\}'; }
has_finished() { [ "$(grep -c "^100 iters" "$1.out")" -eq "$2" ]; }

for host in a b c; do start $host; done

ping c a 1000000000
await is_busy c
roce fault partition "$(cat c.device)"
await grep -h 'retry counter exceeded' a.out c.out

ping b a 100
await has_finished b 1
echo "b reaches a meanwhile"

roce fault heal
ping c a 100
await has_finished c 1
echo "c has reconnected"
