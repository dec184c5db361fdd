# Relays the lines of TAO_METRICS_FILE, and a function's return value, to whoever watches the log.
# The file outlives an attempt, and each sends it from its start, since nobody may have been watching before.

# Numbers the lines from $1 on. Of many with the same keys it keeps a few hundred, so that a rare metric stays.
# shellcheck disable=SC2016
tao_thin_metrics='
  { kind = $0; gsub(/:[^,]*/, "", kind); if (!(kind in count) && kinds >= 100) kind = "" }
  NR == FNR { kinds += !(kind in count); count[kind]++; next }
  { left = count[kind] - ++seen[kind] }
  seen[kind] == 1 || left % int(count[kind] / 400 + 1) == 0 { printf "%.0f %s\n", from + FNR, substr($0, 1, 100000) }
'

# metrics-sent holds how many bytes and lines of the file were read. With $1, a last line needs no end.
tao_relay_metrics() (
  export LC_ALL=C
  read -r tao_bytes tao_number <"$tao_work/metrics-sent"
  tao_size=$(stat -L -c %s "$TAO_METRICS_FILE") || exit 0
  [ "$tao_size" -ge "$tao_bytes" ] || tao_bytes=0 # It was written anew.
  [ "$tao_size" -gt "$tao_bytes" ] || exit 0
  tao_batch=$tao_work/metrics-batch
  { tail -c "+$((tao_bytes + 1))" "$TAO_METRICS_FILE" && { [ -z "$1" ] || echo; } && echo .; } | sed '$d' >"$tao_batch"
  awk -v from="$tao_number" "$tao_thin_metrics" "$tao_batch" "$tao_batch" | tao_mask | while IFS='' read -r tao_line; do
    tao_send "m$tao_line"
    case $tao_line in *[!0-9\ ]*) printf 'm%s\n' "$tao_line" >"$tao_work/last-metrics" ;; esac
  done
  echo "$((tao_bytes + $(wc -c <"$tao_batch"))) $((tao_number + $(wc -l <"$tao_batch")))" >"$tao_work/metrics-sent"
)

tao_keep_relaying_metrics() {
  while sleep "$tao_pause" & wait $!; do
    [ ! -e "$TAO_METRICS_FILE" ] || tao_relay_metrics
    tao_pause=2
  done
}

tao_start_metrics() {
  [ "${NODE_RANK:-0}" = 0 ] || { export TAO_METRICS_FILE="$tao_work/metrics.jsonl" && return; }
  echo 0 0 >"$tao_work/metrics-sent"
  tao_pause=2
  [ ! -s "$TAO_METRICS_FILE" ] || { tao_pause=0 && tao_send "resent m$(($(wc -l <"$TAO_METRICS_FILE")))"; }
  { trap 'kill $!; exit' TERM; tao_forked; tao_keep_relaying_metrics; } >/dev/null 2>&1 &
  tao_await_fork
  tao_metrics_relay=$! tao_helpers="$tao_helpers $!"
}

tao_stop_metrics() {
  [ -n "$tao_metrics_relay" ] || return 0
  kill "$tao_metrics_relay" && wait "$tao_metrics_relay"
  if [ -s "$TAO_METRICS_FILE" ]; then
    tao_has awk || echo "tao: warning: the image has no awk, so $TAO_METRICS_FILE is not read"
    tao_relay_metrics last
  fi
  [ ! -s "$tao_work/returned" ] || tao_send "r $(tao_mask <"$tao_work/returned")"
  [ -s "$tao_work/returned" ] || [ -s "$tao_work/last-metrics" ] || return 0
  tao_send end
  tao_sent_metrics=1
} 2>/dev/null
