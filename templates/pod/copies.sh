# Keeps the input that fetch.sh has at hand on a volume, and up to date. Beside $path lie:
#   $state.source       its address, or .pending while it is first put in place
#   $state.fingerprint  with the number of files and their size; absent while the files are being changed
#   $state.listing      the source's entries that the copy is known to hold
#   $state.files        the names of the files that were fetched; no other file is ever deleted
#   $state.stamps       their sizes and times as they were fetched, which edits.sh compares
#   $state.edited/      what jobs changed on the volume or added to a copy, once it has made way for the source's files
#   $state.readers/ID   a job's hold: `path`, or the name of the copy that it reads
#   $state.copies/NAME/data, with its own .fingerprint, .listing, .files and .stamps
# $path changes only while no job has a hold. Until then a newer state is one of .copies, which its job mounts at $path.

many_readers=50

is_occupied() {
  [ -d "$path" ] || { [ -e "$path" ]; return; }
  # shellcheck disable=SC2010 # Only the start of a name is looked at.
  ls -A "$path" | grep -qv '^\.tao-\|^lost+found$'
}
is_kept() { [ "$(cat "$state.source" 2>/dev/null)" = "$address" ] && is_occupied; }
is_unlisted() { [ ! -e "$state.listing" ]; } # As earlier releases left it.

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

is_owner() { [ -e "$held/alive" ]; }

write() { cat >"$held/written" && mv -f "$held/written" "$1"; }
names() { cut -d ';' -f 3- "$@" | sort; }
local_names() { unfiltered lsf -R --links --files-only "$1" >"$scratch/here" && sort "$scratch/here"; }

# pass_description FROM TO: the fingerprint goes last, since it says that all else is in place.
pass_description() {
  for part in files stamps listing fingerprint; do mv -f "$1.$part" "$2.$part" || return; done
}
has_state() { read -r has _ 2>/dev/null <"$1.fingerprint" && [ "$has" = "$fingerprint" ]; }

hold() {
  copy=$1
  (umask 0 && mkdir -p "$state.readers" && echo "$copy" >"$state.readers/$reader") 2>/dev/null
}
# shellcheck disable=SC2010,SC2012 # Ids and the names of copies are plain.
other_readers() { ls -tr "$state.readers" 2>/dev/null | grep -vxF "$reader"; }
# shellcheck disable=SC2012
newest_copy() { (cd "$state.copies" && ls -t -- */data.fingerprint) 2>/dev/null | sed 's|/.*||; q'; }
find_copy() {
  for found in "$state.copies"/*; do ! has_state "$found/data" || return 0; done
  return 1
}
find_latest() {
  latest=$state.copies/$(newest_copy)/data && latest_data=$latest
  [ -n "$(newest_copy)" ] || latest=$state latest_data=$path
}

# A reader first holds and then looks at the fingerprint, and a writer does the reverse. So one sees the other.
take_path() {
  rm -f "$held/fingerprint"
  [ -z "$(other_readers)" ] || return
  [ ! -e "$state.fingerprint" ] || mv "$state.fingerprint" "$held/fingerprint" || return
  [ -n "$(other_readers)" ] || return 0
  [ ! -e "$held/fingerprint" ] || mv "$held/fingerprint" "$state.fingerprint"
  return 1
}

# Whether $path is empty, or holds only what an unfinished fetch of this address has left.
is_ours() {
  is_occupied && [ "$(cat "$state.pending" 2>/dev/null)" != "$address" ] || return 0
  earlier=$(cat "$state.source" "$state.pending" 2>/dev/null)
  fault InputConflict "$path holds ${earlier:-files that no job fetched}, and not $address"
}

# The marker says `pending` until the data is all in place, and then becomes `source`.
commit() {
  is_ours || return
  rm -f "$state.source" && printf '%s\n' "$address" >"$state.pending" || return
  # Whoever held what was here before must not take this for it.
  grep -lsx path "$state.readers"/* | while IFS='' read -r hold; do rm -f "$hold"; done
  if [ "$action" = fill ]; then
    for entry in "$held"/data/* "$held"/data/.[!.]* "$held"/data/..?*; do
      [ -e "$entry" ] || [ -L "$entry" ] || continue
      case ${entry##*/} in .tao-root.*) continue ;; esac
      rm -rf "${path:?}/${entry##*/}" && mv "$entry" "$path/" || return
    done
  else
    [ ! -e "$path" ] || mv -T "$path" "$held/unfinished" || return
    mv -T "$held/data" "$path" || return
  fi
  pass_description "$held/data" "$state" && mv "$state.pending" "$state.source"
}

# compare PREFIX LISTING: leaves the names of the files that a copy can keep in $scratch/same, and the others in /new.
compare() {
  lines also "$2" "$1.listing" >"$scratch/common" && names "$scratch/common" >"$scratch/same" &&
    lines only "$2" "$1.listing" | names >"$scratch/new"
}

# remove_files FOLDER NAMES: with the folders that they leave empty.
remove_files() {
  [ -s "$2" ] || return 0
  unfiltered delete --links --files-from-raw "$2" "$1" || return
  sed -n 's|/[^/]*$||p' "$2" | sort -ru | tr '\n' '\0' | (cd "$1" && xargs -0 rmdir -p --) 2>/dev/null
  return 0
}

# Files are replaced and never written to, since other copies have hard links to them.
move_files() {
  unfiltered move --links --ignore-times --create-empty-src-dirs --no-update-dir-modtime "$@"
}

# update_path FROM: moves what is new from FROM to $path. What is on record is true after every step.
update_path() {
  set_edits_aside && compare "$state" "$1.listing" && lines only "$state.files" "$scratch/same" >"$scratch/stale" &&
    sort -u "$state.stamps" "$1.stamps" | write "$state.stamps" && sort -u "$state.files" "$1.files" | write "$state.files" &&
    write "$state.listing" <"$scratch/common" || return
  if [ ! -d "$1" ]; then
    mv -fT "$1" "$path"
  elif [ -s "$scratch/same" ]; then
    remove_files "$path" "$scratch/stale" && { [ ! -s "$scratch/new" ] || move_files --files-from-raw "$scratch/new" "$1" "$path"; }
  else
    remove_files "$path" "$scratch/stale" && move_files --exclude '/.tao-*/**' "$1" "$path"
  fi && pass_description "$1" "$state"
}

# link_files FROM TO: gives TO the files in $scratch/same, as copies where the volume has no hard links.
link_files() {
  mkdir "$2" || return
  for entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    case $action:${entry##*/} in fill:.tao-* | fill:lost+found) continue ;; esac
    [ ! -e "$entry" ] || printf '%s\0' "$entry"
  done >"$scratch/top"
  # shellcheck disable=SC2016
  xargs -0 sh -c 'cp -al "$@" "$0" 2>/dev/null || { for each; do rm -rf "$0/${each##*/}"; done; cp -a "$@" "$0"; }' "$2" <"$scratch/top" &&
    local_names "$2" >"$scratch/linked" && lines only "$scratch/linked" "$scratch/same" >"$scratch/stale" &&
    remove_files "$2" "$scratch/stale"
}

# add_copy FROM: makes and holds one of .copies, out of the draft and what FROM can give.
add_copy() {
  mkdir "$held/copy" && added=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ') || return
  if [ -s "$scratch/same" ]; then
    link_files "$1" "$held/copy/data" && remove_empty_folders "$held/copy/data" "$scratch/edited-path" &&
      move_files "$held/data" "$held/copy/data"
  else
    mv "$held/data" "$held/copy/data"
  fi && pass_description "$held/data" "$held/copy/data" && mkdir -p "$state.copies" &&
    mv -T "$held/copy" "$state.copies/$added" && hold "$added"
}

# Earlier releases kept no listing, but gave a bucket's files their times there, and their jobs take no hold.
list_earlier_fetch() {
  : >"$scratch/files" && : >"$scratch/common" && : >"$scratch/here"
  if [ -d "$path" ]; then
    unfiltered lsf -R --links --files-only --format stp --time-format unix "$path" >"$scratch/here" || return
    awk -F ';' -v fetched="$(stat -c %Y "$state.source")" '$2 <= fetched' "$scratch/here" | names |
      grep -av '^\(\.tao-\|lost+found/\)' >"$scratch/files"
  fi
  if is_fixed; then
    cp "$entries" "$scratch/common"
  elif [ "$shape" = folder ] && [ -s "$objects" ] && [ -s "$scratch/here" ]; then
    awk -F ';' 'NR == FNR { here[$0]; next } { name = substr($0, length($1 $2 $3) + 4) }
      ($1 ";" substr($2, 1, length($2) - 9) ";" name) in here { print $1 ";" ($3 == "" ? $2 : $3) ";" name }' \
      "$scratch/here" "$objects" | sort >"$scratch/common"
  fi
  (reader='earlier-release' && hold path) && write "$state.files" <"$scratch/files" && write "$state.listing" <"$scratch/common"
}

# Whether $path needs no change, though it has no fingerprint that says so.
is_up_to_date() {
  [ -n "$is_listed" ] && [ ! -e "$state.fingerprint" ] && cmp -s "$entries" "$state.listing" || return
  [ "$shape" = folder ] && ! is_fixed || return 0
  names "$entries" >"$scratch/new" && [ -z "$(lines only "$state.files" "$scratch/new" | head -n 1)" ] &&
    write "$state.files" <"$scratch/new"
}

# Pods cannot tell which jobs have ended. So staging names them, with the age of each hold, and is run again.
must_ask() {
  [ -z "$answered" ] && [ -n "$(other_readers)" ] && touch -c "$held/alive" && now=$(stat -c %Y "$held/alive") || return
  other_readers | head -n 200 | while read -r holder; do
    printf ' %s=%s' "$holder" $((now - $(stat -c %Y "$state.readers/$holder" || echo "$now")))
  done | { printf 'tao: Readers:' && cat && echo; } >>"$reports"
}

# The newest copy saves fetching its files again.
move_copy_to_path() {
  newer=$(newest_copy) && [ -n "$newer" ] && ! has_state "$state" && take_path || return 0
  rescue_additions "$state.copies/$newer/data" &&
    mv -T "$state.copies/$newer" "$held/newer" && update_path "$held/newer/data" && remove_unread_copies
}

remove_unread_copies() {
  for old in "$state.copies"/*; do
    [ ! -e "$old" ] || grep -qsx "${old##*/}" "$state.readers"/* ||
      { rescue_edits "$old/data" && rescue_additions "$old/data" && mv -T "$old" "$held/old-${old##*/}"; }
  done
  rmdir "$state.copies" 2>/dev/null
  return 0
}

# bring_new PREFIX: fetches what that copy lacks as the draft, and describes the whole new state beside it.
bring_new() {
  compare "$1" "$entries" || return
  bring "$held" || { ! is_owner || fault "$problem" "$address $why"; return 1; }
  is_owner || return
  if [ "$shape" = archive ]; then
    local_names "$held/data"
  else
    [ ! -d "$held/data" ] || names "$entries"
  fi >"$held/data.files" && stamp_draft "$1" && cp "$entries" "$held/data.listing" &&
    echo "$fingerprint $files $size" >"$held/data.fingerprint"
}

list_again() { find_input && is_as_first_seen && is_listed=1 said=''; }

refresh() {
  [ -n "$fingerprint" ] || list_again || return
  ! is_unlisted || list_earlier_fetch || return
  forget_all_edits || return
  ! is_up_to_date || echo "$fingerprint $files $size" | write "$state.fingerprint" || return
  for holder in $ended; do rm -f "$state.readers/$holder"; done
  if ! has_state "$state" || [ -e "$state.copies" ] || is_crowded; then ! must_ask || return 0; fi
  move_copy_to_path || return
  if has_state "$state"; then
    hold path
  elif find_copy; then
    hold "${found##*/}"
  elif [ -z "$is_listed" ] || [ -n "$said" ]; then
    # What was listed before a wait for the lock may be older than what the volume has by now.
    list_again && refresh
  else
    find_latest && bring_new "$latest" || return
    if [ "$latest" = "$state" ] && take_path; then
      update_path "$held/data" && hold path
    else
      add_copy "$latest_data"
    fi
  fi && remove_unread_copies
}
is_crowded() { [ "$(other_readers | grep -c .)" -gt "$many_readers" ]; }

fill() {
  is_ours && list_again && : >"$scratch/none.listing" && bring_new "$scratch/none" && commit && hold path &&
    remove_unread_copies
}

# Finds out which state the job is to read. What the volume has never stands in for a source that cannot be listed.
choose_state() {
  if [ -n "$first_seen" ]; then
    fingerprint=$first_seen files='' size='' newest=''
    ! has_state "$state" && ! find_copy || return 0
  elif is_fixed && read -r fingerprint files size 2>/dev/null <"$state.fingerprint"; then
    return 0
  fi
  list_again
}

keep() {
  copy='' is_listed='' edits=''
  if is_kept; then
    choose_state || { is_absent; return; }
    [ -e "$state.copies" ] || is_crowded || ! has_state "$state" || { hold path && has_state "$state" && is_intact; } || copy=''
  fi
  until [ -n "$copy" ]; do
    lock || fault ClaimNotWritable "${state%/*} cannot be written by user $(id -u)" || return
    if ! { if is_kept; then refresh; else fill; fi; }; then
      copy=''
      [ "$status" != 0 ] || is_absent || ! is_owner || fault ClaimNotWritable "$path cannot be written by user $(id -u)"
    fi
    is_owner || { copy='' status=0 && unlock && continue; }
    unlock
    [ -n "$copy" ] || return "$status"
  done
  printf 'tao: %s holds %s\n' "$path" "$address"
  [ -z "$edits" ] || printf 'tao: Edited: %s\n' "$edits" >>"$reports"
  report_data "$number" "$copy" >>"$reports"
}
