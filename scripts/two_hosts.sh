#!/usr/bin/env bash
# scripts/two_hosts.sh [options of `mstorch run`, such as --shared-memory]
#
# Runs tests/programs/on_two_hosts.py as a job of two hosts with two ranks each. The hosts are network
# namespaces joined by a veth pair, so the machine's own network is not touched. Once the ranks have
# trained to the numbers of one device, it cuts the link, and checks that both hosts end with a
# report. It needs `ip`, `unshare` and `nsenter`, and user namespaces or root.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [[ ${1:-} != --inside ]]; then
  # Everything that it starts ends with it, being in its own namespace of processes.
  exec unshare --map-root-user --net --pid --mount-proc --kill-child "$0" --inside "$@"
fi
shift

logs=$(mktemp -d)
trap 'rm -r "$logs"' EXIT
fail() {
  tail -n 40 "$logs"/*
  echo "two_hosts: $1" >&2
  exit 1
}

unshare --net sleep infinity &
other=$!
while [[ $(readlink /proc/$other/ns/net) == "$(readlink /proc/self/ns/net)" ]]; do sleep 0.1; done
on_host() { nsenter --net="/proc/$(($1 ? other : $$))/ns/net" "${@:2}"; }

ip link add wire0 type veth peer name wire1 netns $other
launchers=()
for host in 0 1; do
  on_host $host ip address add "10.0.0.$((host + 1))/24" dev wire$host
  on_host $host ip link set lo up
  on_host $host ip link set wire$host up
done
for host in 0 1; do
  PYTHONPATH=$root/tests GLOO_SOCKET_IFNAME=wire$host OMP_NUM_THREADS=1 on_host $host timeout 400 \
    "${PYTHON:-python3}" -m mstorch run -n 2 "$@" --nnodes 2 --node-rank $host \
    --master-addr 10.0.0.1 --master-port 29500 \
    "$root/tests/programs/on_two_hosts.py" >"$logs/$host" 2>&1 &
  launchers+=($!)
done

until [[ $(cat "$logs"/* | grep -c "equals one device") == 4 ]]; do
  kill -0 "${launchers[@]}" 2>/dev/null || fail "the job ended before the link was cut"
  sleep 0.2
done
grep -h "equals one device" "$logs"/*
ip link set wire0 down

silent=("ranks 2 and 3: no answer" "ranks 0 and 1: no answer")
for host in 0 1; do
  status=0
  wait "${launchers[host]}" || status=$?
  [[ $status == 1 ]] || fail "host $host ended with status $status"
  grep -q "${silent[host]}" "$logs/$host" || fail "host $host gave no report"
  echo "Host $host, after the link was cut:"
  grep -m 1 -A 3 "ParallelError: " "$logs/$host"
done
