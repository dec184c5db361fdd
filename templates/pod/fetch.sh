# fetch.sh stage|fetch RESULTS [ACTION NEED SHAPE ADDRESS BASE OTHER NAME PATH]...
# Looks for every input before it downloads any, so that one run names all that are missing. RESULTS may be empty.
# ACTION is verify, fetch (to scratch space), keep (on a volume) or fill (keep, where PATH is the volume's root).

mode=$1 results=$2 && shift 2
scratch=/tao/work/fetch status=0 held=''
errors=$scratch/errors listing=$scratch/listing
# The job's container may run as another user than this one.
if [ "$mode" = fetch ]; then umask 0; else umask 002; fi
mkdir -p "$scratch" || exit
. /tao/config/sources.sh

# 65 tells the diagnosis that another attempt cannot help.
fault() {
  printf 'tao: %s: %s\n' "$1" "$2"
  if [ "$1" = FetchFailed ]; then status=69; else status=65; fi
  return 1
}

each_input() {
  step=$1 && shift
  while [ $# -gt 0 ]; do
    action=$1 need=$2 shape=$3 address=$4 base=$5 other=$6 name=$7 path=$8 && shift 8
    state=${path%/*}/.tao-${path##*/}
    [ "$action" != fill ] || state=$path/.tao-root
    "$step" || [ "$step" = verify ] || return
  done
}

is_occupied() {
  [ -d "$path" ] || { [ -e "$path" ]; return; }
  # shellcheck disable=SC2010 # Only the start of a name is looked at.
  ls -A "$path" | grep -qv '^\.tao-\|^lost+found$'
}
is_kept() { [ "$(cat "$state.source" 2>/dev/null)" = "$address" ] && is_occupied; }

find_input() {
  may_exist=''
  look
  case $?:$need$may_exist in
  0:*) ;;
  1:optional) printf 'tao: Absent: %s\n' "$address" && return 1 ;;
  1:*) fault MissingInput "$address $why" ;;
  *) fault FetchFailed "$address $why" ;;
  esac
}

verify() {
  case $action in keep | fill) ! is_kept || return 0 ;; esac
  find_input || return
  [ "$action" != verify ] || [ -z "$commit" ] || printf 'tao: Commit: %s %s\n' "$commit" "$address"
}

# bring FOLDER: the input, ready for use, as FOLDER/data.
bring() {
  printf 'tao: fetching %s\n' "$address"
  why='could not be fetched; the lines above say why' problem=FetchFailed
  download "$1" && [ -e "$1/data" ] || return
  [ "$shape" != archive ] || unpack "$1" || { [ $? = 2 ] || problem=BadArchive; return 1; }
}

# The lock is a folder that holds its owner's draft, so an owner that is taken for dead loses both.
lock() {
  said='' mine=$state.lock-$TAO_RUN_POD held=$state.lock/$TAO_RUN_POD
  mkdir -p "$mine/$TAO_RUN_POD" || return
  until touch "$mine/$TAO_RUN_POD/alive" && mv -T "$mine" "$state.lock" 2>/dev/null; do
    if [ ! -e "$state.lock" ]; then
      mv -T "$mine" "$state.lock" && break
      [ -e "$state.lock" ] || return
    fi
    # Both times come from the volume's clock.
    now=$(stat -c %Y "$mine/$TAO_RUN_POD/alive") || return
    seen=$(stat -c %Y "$state.lock"/*/alive 2>/dev/null | head -n 1)
    if [ $((now - ${seen:-0})) -gt 120 ] && [ -e "$state.lock" ]; then
      [ -n "$seen" ] || { sleep 2 && ls "$state.lock"/*/alive >/dev/null 2>&1 && continue; }
      printf 'tao: clearing up after an earlier attempt to fill %s\n' "$path"
      mv -T "$state.lock" "$mine.dead" && rm -rf "$mine.dead"
    elif [ -z "$said" ]; then
      said=1 && printf 'tao: waiting for another job to fill %s\n' "$path"
    fi
    sleep 1
  done
  while sleep 10 && [ -e "$held/alive" ]; do touch -c "$held/alive"; done >/dev/null 2>&1 &
  heartbeat=$!
}

unlock() {
  [ -n "$held" ] || return 0
  kill "$heartbeat" 2>/dev/null
  [ ! -e "$held/alive" ] || mv -T "$state.lock" "$mine"
  rm -rf "$mine"
  held=''
}
trap 'unlock; exit 143' TERM

# The marker says `pending` until the data is all in place, and then becomes `source`.
commit() {
  rm -f "$state.source" && printf '%s\n' "$address" >"$state.pending" || return
  if [ "$action" = fill ]; then
    for entry in "$held"/data/* "$held"/data/.[!.]* "$held"/data/..?*; do
      [ -e "$entry" ] || [ -L "$entry" ] || continue
      [ -e "$path/${entry##*/}" ] || mv "$entry" "$path/" || return
    done
  else
    rmdir "$path" 2>/dev/null
    [ -e "$path" ] || mv -T "$held/data" "$path" || return
  fi
  mv "$state.pending" "$state.source"
}

keep() {
  until is_kept; do
    lock || fault ClaimNotWritable "${state%/*} cannot be written by user $(id -u)" || return
    if is_kept; then
      :
    elif is_occupied && [ "$(cat "$state.pending" 2>/dev/null)" != "$address" ]; then
      earlier=$(cat "$state.source" "$state.pending" 2>/dev/null)
      fault InputConflict "$path holds ${earlier:-files that no job fetched}, and not $address"
    elif find_input; then
      if bring "$held"; then
        [ ! -e "$held/alive" ] || commit || fault ClaimNotWritable "$path cannot be written by user $(id -u)"
      else
        [ ! -e "$held/alive" ] || fault "$problem" "$address $why"
      fi
    fi
    [ -e "$held/alive" ] && unlock && return "$status"
    unlock
  done
  printf 'tao: %s already holds %s\n' "$path" "$address"
}

place() {
  case $action in
  keep | fill) keep ;;
  fetch)
    if find_input; then
      rm -rf "$scratch/draft" "$path" && mkdir -p "$scratch/draft" "${path%/*}"
      { bring "$scratch/draft" && mv "$scratch/draft/data" "$path"; } || fault "$problem" "$address $why"
      rm -rf "$scratch/draft"
    fi
    return "$status"
    ;;
  esac
}

# shellcheck disable=SC2086 # $brief is a list of options.
verify_results() {
  probe=$results/tao-logs/.probe-$TAO_RUN_POD
  if echo probe >"$scratch/probe" && rclone copyto $brief --no-check-dest "$scratch/probe" "$probe" 2>"$errors"; then
    rclone deletefile $brief "$probe" 2>/dev/null || true
  elif grep -q 'StatusCode: [34]\|googleapi: [^0-9]*40[0-4]\|RESPONSE 40[0-4]\|directory not found' "$errors"; then
    fault ResultsNotWritable "$results cannot be written: $(last_error)"
  else
    fault FetchFailed "$results cannot be reached: $(last_error)"
  fi
}

# A pod of an earlier attempt that still runs would go on adding and deleting checkpoints after they were fetched.
stop_older_pods() {
  [ -n "$TAO_RUN_UNENDED" ] || return 0
  . /tao/config/owner.sh
  tao_is_replaced || { tao_write_stored_owner && sleep "$tao_bucket_patience" && true >/tao/work/awaited; }
}

restore_results() {
  mkdir -p /tao/work/results /tao/work/bin || exit
  stop_older_pods
  if [ -n "$TAO_RUN_RETRY" ]; then sh /tao/config/restore.sh "$results"; else rclone copy --exclude '/tao-logs/**' "$results/" /tao/work/results; fi ||
    fault FetchFailed "the earlier results in $results could not be fetched" || return
  cp "$(which rclone)" /tao/work/bin/rclone || exit
  [ ! -f /etc/ssl/certs/ca-certificates.crt ] || cp /etc/ssl/certs/ca-certificates.crt /tao/work/bin/ca.crt
  [ -z "$(ls /tao/work/results)" ] || printf 'tao: restored the earlier results in %s\n' "$results"
}

[ "$mode" = fetch ] || each_input verify "$@"
[ -z "$results" ] || verify_results
[ "$status" = 0 ] && each_input place "$@" || exit "$status"
[ "$mode" = stage ] || [ -z "$results" ] || restore_results || exit
exit "$status"
