# The runtime holds back a line without an end, so a progress bar would look like a stall. This tells whoever watches
# the log that the line has grown, behind the same mark as a status line. With TAO_RUN_BARS rank 0 also sends the
# output's length and the bar's last state, for log_metrics to read. The copy from which it takes that is masked.

tao_beat() {
  [ -n "$TAO_RUN_BARS" ] && [ "${NODE_RANK:-0}" = 0 ] || { tao_send '' && return; }
  tao_send "b$tao_now $(tail -c 3000 "$1" | tail -n 1 | tr '\r' '\n' | LC_ALL=C grep -a '[0-9]' | tail -n 1)"
}

tao_start_heartbeat() {
  while sleep "$TAO_RUN_HEARTBEAT"; do
    set -- "$tao_copy"
    [ -e "$1" ] || set -- /proc/self/fd/5 # The job has emptied its results folder.
    tao_before=$tao_now tao_now=$(stat -L -c %s "$1")
    [ "$tao_now" = "$tao_before" ] || [ -z "$(tail -c 1 "$1")" ] || tao_beat "$1"
  done >/dev/null 2>&1 &
  tao_helpers="$tao_helpers $!"
}
