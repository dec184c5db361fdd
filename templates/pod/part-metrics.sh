# shellcheck disable=SC2030,SC2031 # The functions that send a batch run in the subshell that reads it.
# Relays the lines of TAO_METRICS_FILE, and a function's return value, to whoever watches the log.
# The file outlives an attempt, and each sends it from its start, since nobody may have been watching before.
# So it does with $tao_work/reports, which goes with the pod. Hooks append metrics there, and anyone `!` and a warning.

# Numbers the lines from $1 on. Of many with the same keys it keeps a few hundred, with the last, so that a rare metric
# stays. Where there are too many kinds to tell apart, it keeps the last line with each key.
# shellcheck disable=SC2016
tao_thin_metrics='
  { kind = keys = $0; gsub(/: *null/, "=", kind); gsub(/:[^,]*/, "", kind); kind = kind ($0 ~ /NaN|nan"|Infinity|inf"/) }
  !(kind in count) && kinds >= 100 { kind = "" }
  NR == FNR && kind == "" { gsub(/:[^,]*/, "", keys); for (n = split(keys, key, /[{},] */); n; n--) last[key[n]] = FNR }
  NR == FNR { kinds += !(kind in count); count[kind]++; next }
  FNR == 1 { for (name in last) is_last[last[name]] }
  { left = count[kind] - ++seen[kind] }
  seen[kind] == 1 || FNR in is_last || left % int(count[kind] / 400 + 1) == 0 {
    printf "%.0f %s\n", from + FNR, substr($0, 1, 1000000)
  }
'

# A credential that is a short word or number is also part of names and figures by chance, as `train` is of `train_loss`.
# This puts a mark into it there, so that it is not masked. A figure that is the credential becomes text, which is.
# shellcheck disable=SC2016
tao_spare_figures='
  function spared(text, word, is_key, is_count,  at, done, near, inside) {
    inside = is_key ? "[^\"]" : "[0-9.]"
    for (done = ""; (at = index(text, word)); text = substr(text, at + length(word))) {
      done = done substr(text, 1, at - 1)
      near = substr(done, length(done)) substr(text, at + length(word), 1)
      if (is_count || near ~ inside) done = done substr(word, 1, 1) "\001" substr(word, 2)
      else done = done (is_key ? word : "\"" word "\"")
    }
    return done text
  }
  BEGIN {
    for (n = split(ENVIRON["TAO_RUN_MASK"], names, " "); n; n--)
      if ((word = ENVIRON[names[n]]) ~ /^([A-Za-z][a-z]*|[0-9]+)$/ && length(word) > 3 && length(word) < 12) words[word]
      else if (length(word) > 3) others[word]
  }
  {
    gsub(/\\"/, "\002")
    count = split($0, parts, "\"")
    for (n = 1; n <= count; n++) {
      is_key = n % 2 == 0 && parts[n + 1] ~ /^ *:/
      is_count = n == 1 ? parts[n] ~ /^[0-9]+ [{]?$/ : n % 2 && parts[n - 1] ~ /^(max_)?(step|epoch)$/
      is_figure = is_count || (n % 2 && parts[n] ~ /^ *:/)
      text = parts[n]
      for (word in others) if (index(text, word)) is_key = is_figure = 0
      for (word in words) if (is_key || (is_figure && word ~ /^[0-9]/)) text = spared(text, word, is_key, is_count)
      gsub(/\002/, "\\\"", text)
      printf "%s%s", text, n < count ? "\"" : "\n"
    }
  }
'
tao_mask_json() {
  if [ -n "$TAO_RUN_MASK" ] && tao_has awk; then awk "$tao_spare_figures" | tao_mask | tr -d '\001'; else tao_mask; fi
}

# Whether the file $1 no longer has what was last sent, $2, before the place $tao_bytes.
tao_is_rewritten() {
  set -- "$1" "$2" "$(wc -c <"$2")"
  [ "$(tail -c "+$((tao_bytes - $3 + 1))" "$1" | head -c $(($3)) | md5sum)" != "$(md5sum <"$2")" ]
}

# Has the function $2 send the new lines of the file $1, which are in $tao_batch. With $3, a last line needs no end.
tao_relay_lines() (
  export LC_ALL=C
  tao_batch=$tao_work/metrics-batch tao_bytes=0 tao_number=0
  [ ! -s "$tao_work/$2" ] || read -r tao_bytes tao_number <"$tao_work/$2"
  tao_size=$(stat -L -c %s "$1") || exit 0
  [ "$tao_size" -ge "$tao_bytes" ] || tao_bytes=0
  [ "$tao_bytes" = 0 ] || ! tao_is_rewritten "$1" "$tao_work/$2-last" || tao_bytes=0
  [ "$tao_size" -gt "$tao_bytes" ] || exit 0
  { tail -c "+$((tao_bytes + 1))" "$1" && { [ -z "$3" ] || echo; } && echo .; } | sed '$d' >"$tao_batch"
  [ -s "$tao_batch" ] || exit 0
  "$2"
  tail -c 1000000 "$tao_batch" >"$tao_work/$2-last"
  echo "$((tao_bytes + $(wc -c <"$tao_batch"))) $((tao_number + $(wc -l <"$tao_batch")))" >"$tao_work/$2"
)

tao_numbered_batch() { awk -v from="$tao_number" "$tao_thin_metrics" "$tao_batch" "$tao_batch" | tao_mask_json; }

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
    tao_send "r $(tao_mask_json <"$tao_work/returned")"
    tao_sent_metrics=1
  }
} 2>/dev/null

# The wrapper may warn until its own end, also where the command never began. The mark says that nothing follows.
tao_end_reports() {
  [ ! -s "$tao_work/reports" ] || { tao_relay_lines "$tao_work/reports" tao_send_reports last; tao_sent_metrics=1; }
  [ ! -s "$tao_work/last-metrics" ] || tao_sent_metrics=1
  tao_send_saves
  [ -z "$tao_sent_metrics" ] || tao_send end
} 2>/dev/null
