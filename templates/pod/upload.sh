# upload.sh remember | repeat LOG | finish PATIENCE EXIT_CODE | log LOG | report REPORT
# Sends the files of the results folder that have changed since they were last sent. It runs in the job's own image,
# and is silent while all is well: its output would count as the job's, and hide a stall.
# A pass sends whole files, then the markers that vouch for them, and only then deletes what the program has deleted.

state=/tao/work/upload remote=$TAO_RUN_UPLOAD_TO child='' start='' last='' suspect_after=''
newline='
'
export LC_ALL=C
mkdir -p "$state" "$TAO_RESULTS_ROOT" && cd "$TAO_RESULTS_ROOT" || exit
for tool in find stat sort od grep sed awk; do
  command -v "$tool" >/dev/null || { echo "the image has no $tool" >"$state/why" && exit 1; }
done
. /tao/config/checkpoints.sh
. /tao/config/owner.sh
. /tao/config/upload-peers.sh
. /tao/config/upload-links.sh
trap '[ -z "$child" ] || { kill "$child" && wait "$child"; } 2>/dev/null; exit 143' TERM

interruptibly() {
  "$@" &
  child=$!
  wait "$child"
  set -- $?
  child=''
  return "$1"
}

# A second try of rclone's own would look at the files again, and not ask whether they are whole.
rclone() {
  set -- "$@" --retries 1 --low-level-retries 3 --copy-links
  interruptibly sh /tao/config/rclone.sh "$@" 2>"$state/errors" && return
  sh /tao/config/rclone.sh last-error "$state/errors" >"$state/why"
  return 1
}

# TAO_RUN_EXCLUDES holds arguments for find, one a line.
each_file() (
  set -f && IFS=$newline
  # shellcheck disable=SC2086 # A list of find's tests, one a line.
  find "${start:-.}" '(' -path ./tao-logs $TAO_RUN_EXCLUDES ')' -prune -o '(' -type f -o -type l ')' "$@"
)

# A link to a file counts as that file, so that *_latest.pth is a checkpoint in the bucket too.
# shellcheck disable=SC2120 # upload-links.sh passes further tests.
survey() { each_file "$@" ! -path "*$newline*" -exec stat -L -c '%f %Y %s %i %n' {} + 2>/dev/null | grep -a '^8'; }

# `sent` has the survey's line of each stored file, behind 1 if it was whole, 0 if it was growing, or - once it is deleted.
# This prints the lines that differ, behind whether the file is in a checkpoint and the size of its whole stored copy.
# shellcheck disable=SC2016
compare='
  BEGIN { within = ENVIRON["TAO_RUN_CHECKPOINTS"]; sub(/[$]$/, "(/|$)", within); printf "" >gone }
  { file = substr($0, index($0, " ./") + 3) }
  FILENAME == sent && $1 == "-" { delete stored[file]; delete size[file]; next }
  FILENAME == sent { stored[file] = substr($0, 3); size[file] = $1 ? $4 : -1; next }
  stored[file] != $0 {
    is_within = (within != "" && file ~ within) || file ~ "^tao-checkpoints/[^/]*/[^/]*/"
    stored_size = file in size ? size[file] : -1
    print is_within, stored_size, $0
  }
  { delete stored[file] }
  END { for (file in stored) print file >gone }
'

markers='trainer_state.json .metadata meta.pt metadata.json commit_success.txt _CHECKPOINT_METADATA random_states_0.pkl'
is_marker() {
  case " $markers latest latest_checkpointed_iteration.txt " in *" ${1##*/} "*) return 0 ;; esac
  return 1
}

vouched_for_by() {
  case ${1##*/} in
  latest) printf '%s/%s\n' "${1%/*}" "$(head -c 200 "$1" | tr -cd '[:graph:]')" ;;
  latest_*) printf '%s/iter_%07d\n' "${1%/*}" "$(tr -cd 0-9 <"$1" | sed 's/^0*//; s/^$/0/')" ;;
  *) printf '%s\n' "${1%/*}" ;;
  esac
}

# The rest work on one file: file, size, changed, inode, in_checkpoint and stored_size.
is_open() { case $open in *" $inode "*) ;; *) false ;; esac; }
is_log() { case $file in *tfevents*) ;; *) tao_is_text "$file" ;; esac; }

is_whole() {
  ! is_open && ! tao_is_torn "$file" || return
  [ -z "$suspect_after" ] || [ "$changed" -lt "$suspect_after" ] || [ -n "$(tao_format_of "$file")" ]
}

# A folder that is saved over still has the marker of the save before. That goes from the bucket first.
is_ahead_of_its_marker() {
  [ "$stored_size" -ge 0 ] && tao_has_checkpoint_suffix "$file" || return
  if [ "${NODE_RANK:-0}" != 0 ]; then
    [ "${file##*.}" != distcp ] || printf '%s\n' "${file%/*}/.metadata" >>"$state/stale"
    return 1
  fi
  for marker in $markers; do
    marked=$(stat -c %Y "${file%/*}/$marker" 2>/dev/null) || continue
    [ "$marked" -ge "$changed" ] || { [ "$last" != success ]; return; }
    printf '%s\n' "${file%/*}/$marker" >>"$state/stale"
  done
  return 1
}

# Sets group, or fails if the file is to be held back.
sort_file() {
  group=whole
  if is_marker "$file"; then
    group=markers
    [ "$last" = success ] || { ! is_open && ! tao_is_torn "$file"; }
  elif [ "$in_checkpoint" = 1 ] || tao_has_checkpoint_suffix "$file"; then
    [ "$last" = success ] || is_whole || { [ "$size" = 0 ] && ! tao_has_checkpoint_suffix "$file" && [ "$stored_size" -le 0 ]; } || return
    ! is_ahead_of_its_marker
  elif [ "$stored_size" -lt 0 ] || [ "$last" = success ] || is_whole; then
    group=others
  else
    group=others
    [ "$size" -ge "$stored_size" ] && [ -z "$(tao_format_of "$file")" ] && is_log
  fi
}

sort_files() {
  open=" $(find /proc/[0-9]*/fd -type l -perm -200 -exec stat -L -c '%d:%i' {} + 2>/dev/null |
    sed -n "s/^$(stat -c %d .)://p" | tr '\n' ' ')"
  while IFS=' ' read -r in_checkpoint stored_size mode changed size inode _ && IFS='' read -r line <&4; do
    file=./${line#* ./}
    # These say that a save is under way. In the bucket, the missing marker says that.
    case $file in *-unfinished | */checkpoint-is-incomplete.txt) continue ;; esac
    sort_file || { printf '%s\n' "$file" >&5 && continue; }
    # A file that changed in this very second can change again without showing it.
    [ "$changed" -lt "$((began - 1))" ] || [ -n "$last" ] || mode=0
    is_open
    printf '%s %s\n' "$? $mode $changed $size $inode" "$file" >>"$state/$group"
  done <"$state/changed" 4<"$state/changed" 5>"$state/held"
}

send() {
  [ -s "$state/$1" ] || return 0
  group=$1 && shift
  cut -d' ' -f6- "$state/$group" | cut -c 3- >"$state/names"
  rclone copy --no-traverse --files-from-raw "$state/names" . "$remote" "$@" && cat "$state/$group" >>"$state/sent"
}

# Deletes the files that $1 lists.
delete() {
  [ -s "$state/$1" ] || return 0
  sort -u "$state/$1" | cut -c 3- >"$state/names"
  rclone delete --no-traverse --files-from-raw "$state/names" "$remote" && sed 's/^/- /' "$state/$1" >>"$state/sent"
}

is_vouching_rightly() {
  folder=$(vouched_for_by "$file") && stem=${folder%.ckpt}
  [ ! -e "${stem%-EMA}-unfinished" ] && [ ! -e "$folder/checkpoint-is-incomplete.txt" ] || [ "$last" = success ] || return
  [ "$changed" -lt "$surveyed" ] && [ "$((changed + 1))" -lt "$peers_stored" ] && ! grep -qF -- "$folder/" "$state/held-anywhere"
}

# Sets `settled` to the time of the first that has to wait.
send_markers() {
  settled=$surveyed
  while IFS='' read -r line; do
    file=./${line#* ./} changed=${line#* * } && changed=${changed%% *}
    if is_vouching_rightly; then printf '%s\n' "$line"; else [ "$changed" -ge "$settled" ] || settled=$changed; fi
  done <"$state/markers" >"$state/due"
  send due
}

# Not before that which took its place is whole in the bucket. `noticed` has the time at which each was first missed.
delete_gone() {
  touch "$state/noticed"
  awk -v now="$began" -v noticed="$state/noticed" \
    'FILENAME == noticed { at[substr($0, length($1) + 2)] = $1; next } { print ($0 in at ? at[$0] : now), $0 }' \
    "$state/noticed" "$state/gone" >"$state/names" && mv "$state/names" "$state/noticed"
  while IFS='' read -r line; do
    file=./${line#* }
    [ ! -e "$file" ] || continue
    if [ -s "$state/held" ] || [ "${line%% *}" -gt "$settled" ] || [ "${line%% *}" -ge "$peers_settled" ]; then
      is_deletion_due=1
    elif ! is_marker "$file"; then
      printf '%s\n' "$file"
    elif printf '%s\n' "$file" >&5 && [ ! -e "${file%/*}" ] && has_peers; then
      printf '%s\n' "${file%/*}" >&6 # The other pods have their own part of it.
    fi
  done <"$state/noticed" >"$state/files" 5>"$state/stale" 6>"$state/folders"
  delete stale && delete files || return
  while IFS='' read -r folder; do rclone delete "$remote/${folder#./}/" || return; done <"$state/folders"
}

# A retry has not fetched the older checkpoints, so nothing here can delete them. Those that `outdated` names are taken
# for sent and since deleted.
adopt_outdated() {
  [ -s /tao/work/outdated ] && [ -s /tao/work/found-in-bucket ] || return 0
  awk '
    FILENAME == ARGV[1] { outdated[$0]; next }
    FILENAME == ARGV[2] { known[substr($0, index($0, " ./") + 3)]; next }
    !($0 in known) { for (path = $0; !(path in outdated) && sub("/[^/]*$", "", path);); if (path in outdated) print "1 0 0 0 0 ./" $0 }
  ' /tao/work/outdated "$state/sent" /tao/work/found-in-bucket >"$state/names" && cat "$state/names" >>"$state/sent"
}

pass() {
  adopt_outdated
  began=$(date +%s) is_deletion_due=''
  surveyed=$began
  [ -z "$last" ] || surveyed=$never
  for list in whole others markers stale; do true >"$state/$list"; done
  list_links
  { survey; survey_linked; } |
    awk -v sent="$state/sent" -v gone="$state/gone" "$compare" "$state/sent" - >"$state/changed" 2>"$state/why" || return
  # What a marker has followed was not cut off.
  [ -z "$suspect_after" ] || while IFS=' ' read -r _ _ _ changed _ _ file; do
    ! is_marker "$file" || [ "$changed" -lt "$suspect_after" ] || suspect_after=$((changed + 1))
  done <"$state/changed"
  sort_files
  if [ -n "$TAO_RUN_TURN" ] && { [ -s "$state/changed" ] || [ -s "$state/gone" ]; } && tao_is_replaced; then
    echo 'a later attempt has taken over the results' >"$state/why" && exit 1
  fi
  # A checkpoint that changes on its way is not stored. Of a log that grows, what is there so far is.
  delete stale && send whole
  set -- $?
  send others --local-no-check-updated && [ "$1" = 0 ] || return
  settled=$surveyed
  if [ -s "$state/markers" ] || [ -s "$state/gone" ]; then
    # Its peers may be waiting for this pod, as it is for them.
    [ -e "$state/told" ] || tell_peers "$surveyed" 0 || return
    ask_peers && send_markers && delete_gone || return
  fi
  tell_peers "$surveyed" "$settled"
}

# Whether another pass can store more, once the other pods have done theirs.
is_waiting_for_peers() {
  has_peers && { [ "$settled" != "$never" ] || [ -n "$is_deletion_due" ]; } || return
  [ "$peers_stored" != "$never" ] || { [ "$peers_settled" != "$never" ] && [ "$last" = success ]; } || return
  [ "$last" = success ] || { [ "$settled" != "$never" ] && [ "$(date +%s)" -lt "$((ended + ${TAO_RUN_GRACE:-0} - 5))" ]; }
}

# rclone's list of files cannot hold these.
# shellcheck disable=SC2016 # The inner shell expands them.
send_names_with_line_breaks() {
  each_file -type f -path "*$newline*" -exec sh -c \
    'for file; do sh /tao/config/rclone.sh copyto "$file" "$0/${file#./}" || exit; done' "$remote" {} + 2>"$state/why"
}

send_log() { rclone copyto --local-no-check-updated "$1" "$remote/tao-logs/$TAO_JOB_ID/$TAO_RUN_POD.${2:-log}"; }

case $1 in
remember) survey | sed 's/^/1 /' >"$state/sent" ;;
log) send_log "$2" ;;
report) send_log "$2" report ;;
repeat)
  pause=10 failures=0 log_sent=0
  while interruptibly sleep "$pause"; do
    if pass; then failures=0; else failures=$((failures + 1)); fi
    [ "$failures" != 3 ] || printf 'tao: warning: uploads keep failing: %s\n' "$(cat "$state/why")"
    # The whole log is sent each time, so a long one must have grown by a share.
    size=$(stat -c %s "$2")
    [ "$size" -le "$((log_sent + log_sent / 100))" ] || { send_log "$2" && log_sent=$size; }
    pause=$((10 + $(date +%s) - began))
    [ "$pause" -lt 120 ] || pause=120
  done
  ;;
finish)
  ended=$(date +%s) last=failure
  deadline=$((ended + $2))
  [ "$3" != 0 ] || last=success
  # A signal can end a program in the middle of a write.
  [ "$3" -le 128 ] || suspect_after=$(($(date +%s) - 5))
  # The ticker's last sleep outlives it, and must not hold the log open.
  while (exec sleep 20 >/dev/null 2>&1); do echo 'tao: still uploading the results'; done &
  sleeper=$!
  trap 'kill "$sleeper"' EXIT
  while :; do
    if pass && send_names_with_line_breaks; then
      is_waiting_for_peers || break
      deadline=$(($(date +%s) + $2))
    else
      [ "$(date +%s)" -lt "$deadline" ] || exit 1
    fi
    sleep 1
  done
  sed 's|^\./\(.*\)|tao: warning: \1 may be half-written, and is not uploaded|' "$state/held"
  [ "$settled" = "$never" ] || echo 'tao: warning: the last checkpoint is not whole in the bucket, and has no marker there'
  ;;
esac
