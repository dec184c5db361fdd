# shellcheck disable=SC2030,SC2031 # The functions that send a batch run in the subshell that reads it.
# Relays the lines of TAO_METRICS_FILE, and a function's return value, to whoever watches the log.
# The file outlives an attempt, and each sends it from its start, since nobody may have been watching before.
# So it does with $tao_work/reports, which goes with the pod. Hooks append metrics there, and anyone `!` and a warning.

# Numbers the lines from $1 on. Of many with the same keys it keeps a few hundred, so that a rare metric stays.
# shellcheck disable=SC2016
tao_thin_metrics='
  { kind = $0; gsub(/:[^,]*/, "", kind); if (!(kind in count) && kinds >= 100) kind = "" }
  NR == FNR { kinds += !(kind in count); count[kind]++; next }
  { left = count[kind] - ++seen[kind] }
  seen[kind] == 1 || left % int(count[kind] / 400 + 1) == 0 { printf "%.0f %s\n", from + FNR, substr($0, 1, 100000) }
'

# Has the function $2 send the new lines of the file $1, which are in $tao_batch. With $3, a last line needs no end.
tao_relay_lines() (
  export LC_ALL=C
  tao_batch=$tao_work/metrics-batch tao_bytes=0 tao_number=0
  [ ! -s "$tao_work/$2" ] || read -r tao_bytes tao_number <"$tao_work/$2"
  tao_size=$(stat -L -c %s "$1") || exit 0
  [ "$tao_size" -ge "$tao_bytes" ] || tao_bytes=0 # It was written anew.
  [ "$tao_size" -gt "$tao_bytes" ] || exit 0
  { tail -c "+$((tao_bytes + 1))" "$1" && { [ -z "$3" ] || echo; } && echo .; } | sed '$d' >"$tao_batch"
  "$2"
  echo "$((tao_bytes + $(wc -c <"$tao_batch"))) $((tao_number + $(wc -l <"$tao_batch")))" >"$tao_work/$2"
)

tao_numbered_batch() { awk -v from="$tao_number" "$tao_thin_metrics" "$tao_batch" "$tao_batch" | tao_mask; }

tao_send_metrics() {
  tao_numbered_batch | while IFS='' read -r tao_line; do
    tao_send "m$tao_line"
    case $tao_line in *[!0-9\ ]*) printf 'm%s\n' "$tao_line" >"$tao_work/last-metrics" ;; esac
  done
}

tao_send_reports() {
  if grep -aq '^!' "$tao_batch"; then
    grep -a '^!' "$tao_batch" | { awk '!seen[$0]++' || cat; } | tail -n 20 | tao_mask | cut -b 1-2000 |
      while IFS='' read -r tao_line; do tao_send "$tao_line"; done
  fi
  [ "${NODE_RANK:-0}" != 0 ] || tao_numbered_batch | while IFS='' read -r tao_line; do
    case ${tao_line#* } in '{'*) tao_send "h$tao_line" ;; esac
  done
}

# With $1 it is the last time. Only rank 0 has $tao_metrics_file.
tao_relay_metrics() {
  [ ! -e "$tao_work/reports" ] || tao_relay_lines "$tao_work/reports" tao_send_reports
  [ ! -e "$tao_metrics_file" ] || tao_relay_lines "$tao_metrics_file" tao_send_metrics "$1"
}

tao_keep_relaying_metrics() {
  while sleep "$tao_pause" & wait $!; do
    tao_relay_metrics
    tao_pause=2
  done
}

tao_start_metrics() {
  tao_pause=2 tao_metrics_file=$TAO_METRICS_FILE
  [ "${NODE_RANK:-0}" = 0 ] || { tao_metrics_file='' && export TAO_METRICS_FILE="$tao_work/metrics.jsonl"; }
  [ ! -s "$tao_metrics_file" ] || { tao_pause=0 && tao_send "resent m$(($(wc -l <"$tao_metrics_file")))"; }
  { trap 'kill $!; exit' TERM; tao_forked; tao_keep_relaying_metrics; } >/dev/null 2>&1 &
  tao_await_fork
  tao_metrics_relay=$! tao_helpers="$tao_helpers $!"
}

tao_stop_metrics() {
  [ -n "$tao_metrics_relay" ] || return 0
  kill "$tao_metrics_relay" && wait "$tao_metrics_relay"
  [ ! -s "$tao_metrics_file" ] || tao_has awk || echo "tao: warning: the image has no awk, so $tao_metrics_file is not read"
  tao_relay_metrics last
  [ -z "$tao_metrics_file" ] || [ ! -s "$tao_work/returned" ] || {
    tao_send "r $(tao_mask <"$tao_work/returned")"
    tao_sent_metrics=1
  }
} 2>/dev/null

# The wrapper may warn until its own end, also where the command never began. The mark says that nothing follows.
tao_end_reports() {
  [ ! -s "$tao_work/reports" ] || { tao_relay_lines "$tao_work/reports" tao_send_reports last; tao_sent_metrics=1; }
  [ ! -s "$tao_work/last-metrics" ] || tao_sent_metrics=1
  [ -z "$tao_sent_metrics" ] || tao_send end
} 2>/dev/null
