# What the uploads of a job's pods tell each other, through a file each in the bucket. Its first line has two times: what
# was written before the first is stored, but for the files on the further lines; and so are all markers before the second.

peers=$remote/tao-logs/$TAO_JOB_ID/.uploaded never=9999999999

has_peers() { [ "${NNODES:-1}" != 1 ]; }

tell_peers() {
  has_peers || return 0
  { echo "$1 $2" && cat "$state/held"; } >"$state/told" && rclone copyto --no-check-dest "$state/told" "$peers/$NODE_RANK"
}

# Sets peers_stored and peers_settled to the earliest of those times. An elastic job's pods come and go.
ask_peers() {
  peers_stored=$never peers_settled=$never
  cp "$state/held" "$state/held-anywhere"
  has_peers || return 0
  rm -rf "$state/peers" && mkdir "$state/peers" && rclone copy "$peers" "$state/peers" || return
  rm -f "$state/peers/$NODE_RANK"
  count=1
  for told in "$state/peers"/*; do
    read -r stored settled 2>/dev/null <"$told" || continue
    case $NNODES in *:*) [ "$stored" -gt "$((began - 600))" ] || continue ;; esac
    count=$((count + 1))
    [ "$stored" -ge "$peers_stored" ] || peers_stored=$stored
    [ "$settled" -ge "$peers_settled" ] || peers_settled=$settled
    sed 1d "$told" >>"$state/held-anywhere"
  done
  [ "$count" -ge "${NNODES%:*}" ] || peers_stored=0 peers_settled=0
}
