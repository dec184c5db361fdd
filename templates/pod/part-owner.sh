# Makes this pod the one of its rank that writes the results, and ends its program at once when another takes over.

. "$tao_config/owner.sh"
tao_alive=$TAO_RESULTS_ROOT/$tao_owners/.alive-$TAO_RUN_POD
tao_pulse=1 tao_patience_for_older=10
[ -z "$TAO_RUN_UPLOAD_TO" ] || tao_pulse=10 tao_patience_for_older=$tao_bucket_patience

# It must not save either, so it gets no SIGTERM.
# shellcheck disable=SC2086 # A list of process ids.
tao_give_way() {
  read -r tao_self _ </proc/self/stat
  true >"$tao_work/replaced"
  kill -USR1 $$
  while tao_all=$(tao_descendants "$tao_self") && [ -n "$tao_all" ]; do kill -KILL $tao_all; done
  rm -f "$tao_alive"
}

tao_leave_to_successor() {
  tao_interrupted=1
  [ -e "$tao_work/replaced" ] || return 0
  trap '' PIPE
  wait "$tao_guard"
  printf 'lines=\nnote=Replaced\n' >/dev/termination-log
  exit 137
}

tao_guard_results() {
  tao_beats=0
  while sleep "$tao_pulse"; do
    ! tao_is_replaced || { tao_give_way; return; }
    [ -n "$TAO_RUN_UPLOAD_TO" ] || echo "$TAO_RUN_TURN $NODE_RANK $((tao_beats += 1))" 1<>"$tao_alive"
  done
}

# Prints the pulse of each pod that this one replaces, unless Kubernetes has seen those of earlier attempts end.
tao_older_pods() {
  for tao_file in "${tao_alive%/*}"/.alive-*; do
    [ "$tao_file" != "$tao_alive" ] || continue
    read -r tao_job tao_attempt tao_rank tao_beats <"$tao_file" || continue
    if [ "$tao_job $tao_attempt" = "$TAO_RUN_TURN" ]; then [ "$tao_rank" = "$NODE_RANK" ]; else [ -n "$TAO_RUN_UNENDED" ]; fi &&
      echo "${tao_file##*/.alive-} $tao_beats"
  done
} 2>/dev/null

# One that falls silent without a word is dead, or cannot reach the results either. In a bucket none says anything.
tao_await_older_pods() {
  tao_older=$(tao_older_pods) tao_silent=0
  [ -z "$TAO_RUN_UPLOAD_TO" ] || tao_older=$TAO_RUN_UNENDED
  [ ! -e "$tao_work/awaited" ] || tao_older='' # Before the results were fetched.
  while [ -n "$tao_older" ] && [ $((tao_silent += 1)) -le "$tao_patience_for_older" ] && [ -z "$tao_stopped" ]; do
    sleep 1
    [ -n "$TAO_RUN_UPLOAD_TO" ] || [ "$(tao_older_pods)" = "$tao_older" ] || tao_older=$(tao_older_pods) tao_silent=0
  done
}

tao_write_owner() {
  if [ -n "$TAO_RUN_UPLOAD_TO" ]; then
    tao_write_stored_owner
  else
    mkdir -p "${tao_alive%/*}" && echo "$TAO_RUN_TURN $NODE_RANK 0" >"$tao_alive" &&
      echo "$TAO_RUN_TURN $TAO_RUN_POD" >"${tao_alive%/*}/.owner-$NODE_RANK"
  fi
} 2>/dev/null

tao_claim_results() {
  ! tao_is_replaced || tao_refuse Replaced 'a later attempt has taken over the results' || return
  ! tao_write_owner || true >"$tao_work/claimed"
  trap tao_leave_to_successor USR1
  # With a redirection of the call alone, the shell would keep the log's pipe open.
  { exec >/dev/null 2>&1 3>&- 4>&-; tao_guard_results; } &
  tao_guard=$! tao_helpers="$tao_helpers $!"
  tao_await_older_pods
}

tao_release_results() {
  [ -z "$tao_guard" ] || { kill -KILL "$tao_guard" && wait "$tao_guard"; rm -f "$tao_alive"; } 2>/dev/null
}
