# Holds the command back until every rank's name resolves. TAO looks MASTER_ADDR up only once, and a job that is only
# partly placed must be able to give its GPUs back before any work has begun.

# Kubernetes gives each pod its rank only as it starts.
[ -z "$PET_MASTER_ADDR" ] || export PET_NODE_RANK="${PET_NODE_RANK-$NODE_RANK}"

tao_resolves() {
  if tao_has getent; then
    getent hosts "$1"
  elif tao_has python3; then
    python3 -ISc 'import socket, sys; socket.getaddrinfo(sys.argv[1], None)' "$1"
  else
    tao_host=$(hostname -f)
    nslookup "${1%%.*}.${tao_host#*.}" | grep '^Name:'
  fi >/dev/null 2>&1
}

# One pause in the wait for $1. It fails when that has lasted for too long.
tao_wait_for_peer() {
  tao_spent=$(($(date +%s) - tao_began))
  # While our own name resolves, DNS works, and the peer is only slow: it has no address until its image is pulled.
  if [ $tao_spent -ge "$TAO_RUN_PEER_TIMEOUT" ] &&
    { [ $tao_spent -ge 14400 ] || ! tao_resolves "$TAO_JOB_ID-$NODE_RANK.$TAO_JOB_ID"; }; then
    tao_refuse PeerNotFound "the host $1 did not resolve within $tao_spent s"
    return
  fi
  [ $tao_spent -lt 15 ] || [ -n "$tao_said" ] || { tao_said=1 && echo "tao: waiting for $1 to resolve"; }
  tao_nap 0.3
}

tao_await_ranks() {
  tao_began=$(date +%s) tao_rank=0 tao_said=''
  while [ "$tao_rank" -lt "$NNODES" ] && [ -z "$tao_stopped" ]; do
    tao_peer=$TAO_JOB_ID-$tao_rank.$TAO_JOB_ID
    if [ -e "$tao_logs/.ended-$tao_rank" ] || tao_resolves "$tao_peer"; then
      tao_rank=$((tao_rank + 1))
    else
      tao_wait_for_peer "$tao_peer" || return
    fi
  done
  tao_began=$(date +%s)
}

# A pod that has ended leaves DNS, perhaps before a slower rank has looked it up.
tao_leave_ranks() {
  true >"$tao_logs/.ended-$NODE_RANK"
  while [ -z "$tao_stopped" ] && [ $(($(date +%s) - tao_began)) -lt "${TAO_RUN_LINGER:-0}" ]; do sleep 1; done
}
