# Which pod may write the results. Each rank's newest pod leaves "JOB ATTEMPT POD" in a file, where JOB is the time at which
# its job was asked for. A node that is cut off from Kubernetes still reaches the results, so its pod learns it from there.

tao_owners=tao-logs/$TAO_RUN_TRAINING
tao_stored_owners=$TAO_RUN_UPLOAD_TO/$tao_owners
# shellcheck disable=SC2034 # The upload has no use for it.
tao_bucket_patience=15 # By then an older pod has looked, and has given way.

tao_rclone() { sh /tao/config/rclone.sh "$@" --retries 1 --low-level-retries 2 </dev/null 2>/dev/null; }

tao_write_stored_owner() {
  echo "$TAO_RUN_TURN $TAO_RUN_POD" >/tao/work/owner &&
    tao_rclone copyto --no-check-dest /tao/work/owner "$tao_stored_owners/.owner-$NODE_RANK"
}

# tao_is_later JOB ATTEMPT JOB ATTEMPT
tao_is_later() { [ "$1" -gt "$3" ] || { [ "$1" = "$3" ] && [ "$2" -gt "$4" ]; }; } 2>/dev/null

# tao_names_successor RANK reads an owner's line. Every attempt has a rank 0.
tao_names_successor() {
  read -r tao_job tao_attempt tao_owner && [ -n "$tao_owner" ] || return
  tao_is_later "$tao_job" "$tao_attempt" "${TAO_RUN_TURN% *}" "${TAO_RUN_TURN#* }" && return
  [ "$1 $tao_job $tao_attempt" = "$NODE_RANK $TAO_RUN_TURN" ] && [ "$tao_owner" != "$TAO_RUN_POD" ] && [ -e /tao/work/claimed ]
}

tao_is_replaced() {
  for tao_rank in 0 ${NODE_RANK#0}; do
    if [ -n "$TAO_RUN_UPLOAD_TO" ]; then
      tao_rclone cat "$tao_stored_owners/.owner-$tao_rank" | tao_names_successor "$tao_rank"
    else
      tao_names_successor "$tao_rank" <"$TAO_RESULTS_ROOT/$tao_owners/.owner-$tao_rank"
    fi 2>/dev/null && return
  done
  return 1
}
