# shellcheck disable=SC2030,SC2031 # LC_ALL is meant to stay in each subshell.
# Relays this job's entries in its status file to whoever watches the log, who cannot mount the volume.

. "$tao_config/records.sh"

tao_count_records() { echo $(($(tao_records | wc -l))); }
tao_modified() { stat -L -c %y "$TAO_RUN_STATUS_FILE" 2>/dev/null; }

# status-sent holds the last number that was sent, how many of the file's records that covers, and their checksum.
tao_relay_status() (
  export LC_ALL=C
  read -r tao_number tao_sent tao_sum <"$tao_work/status-sent"
  tao_records | sed '${/[]}] *$/!d;}' >"$tao_work/status-records"
  tao_total=$(($(wc -l <"$tao_work/status-records")))
  [ "$(tao_sum_of_first "$tao_sent" <"$tao_work/status-records")" = "$tao_sum" ] || tao_sent=0
  [ "$tao_total" -gt "$tao_sent" ] || exit 0
  tail -n "+$((tao_sent + 1))" "$tao_work/status-records" | cut -b 1-1000000 | tao_mask_json | {
    while IFS='' read -r tao_line; do
      tao_number=$((tao_number + 1)) tao_last="$tao_number $tao_line"
      tao_send "$tao_last"
    done
    printf '%s\n' "$tao_last" >"$tao_work/last-status"
    echo "$tao_number $tao_total $(tao_sum_of_first "$tao_total" <"$tao_work/status-records")" >"$tao_work/status-next"
    mv "$tao_work/status-next" "$tao_work/status-sent"
  }
)

tao_keep_relaying() {
  while sleep 2 & wait $!; do
    tao_before=$tao_now tao_now=$(md5sum <"$TAO_RUN_STATUS_FILE")
    [ "$tao_now" = "$tao_before" ] || tao_relay_status
  done
}

tao_start_status() {
  [ "${NODE_RANK:-0}" = 0 ] || return 0
  tao_earlier=$(tao_count_records) tao_modified_before=$(tao_modified)
  echo "$tao_earlier $(tao_records | tao_sum_of_first "$tao_earlier")" >"$tao_work/status-before"
  # The entries of the job's earlier attempts are sent again, since nobody may have been watching then.
  set -- "${tao_before_job:-$tao_earlier}"
  echo "$1 $1 $(tao_records | tao_sum_of_first "$1")" >"$tao_work/status-sent"
  [ "$1" -ge "$tao_earlier" ] || tao_send "resent $tao_earlier"
  # A stop lets the relay finish what it is sending.
  { trap 'kill $!; exit' TERM; tao_forked; tao_keep_relaying; } >/dev/null 2>&1 &
  tao_await_fork
  tao_relay=$! tao_helpers="$tao_helpers $!"
}

tao_stop_status() {
  [ -n "$tao_relay" ] || return 0
  kill "$tao_relay" && wait "$tao_relay"
  tao_relay_status
  [ ! -s "$tao_work/last-status" ] || read -r tao_relayed _ <"$tao_work/status-sent"
} 2>/dev/null

# The last status that is not a nested object's.
tao_last_state() (
  export LC_ALL=C
  tao_key='"status"[[:space:]]*:[[:space:]]*"'
  tao_last=$(grep -a "$tao_key" | tail -n 1)
  if [ "$(printf '%s\n' "$tao_last" | grep -ao "$tao_key" | wc -l)" -gt 1 ]; then
    tao_last=$(printf '%s\n' "$tao_last" | sed -e :a -e 's/\(.\){[^{}]*}/\1/g' -e ta | grep -a "$tao_key" || printf '%s\n' "$tao_last")
  fi
  printf '%s\n' "$tao_last" | grep -ao "${tao_key}[^\"]*" | tail -n 1 | sed 's/.*"//'
)

# TAO swallows some errors and exits 0. Only its last word counts: any logged error adds a FAILURE line.
tao_judge_status() {
  [ -n "$tao_relay" ] || return 0
  if [ -n "$TAO_RUN_SUCCESS_STATES" ]; then
    tao_state=$(tao_records | tao_last_state)
    printf '%s\n' "$TAO_RUN_SUCCESS_STATES" | grep -qxF -- "${tao_state:-none}" && return
  else
    tao_state=$(tao_new_records | tao_last_state)
    # A file that was written anew may say the same as before.
    [ -n "$tao_state" ] || [ "$(tao_modified)" = "$tao_modified_before" ] || tao_state=$(tao_records | tao_last_state)
    [ "$tao_state" = FAILURE ] || return 0
  fi
  tao_refuse StatusFailure "the command exited 0, but the last status in $TAO_RUN_STATUS_FILE is ${tao_state:-missing}"
}
