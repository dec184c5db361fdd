# Finds the fetched files that were changed or deleted on the volume, so that no job takes them for the source's.
# A stamp is SIZE;TIME;NAME, and an input that is a single file has no name. copies.sh has the terms.

# stamps_of DATA NAMES
stamps_of() {
  if [ -d "$1" ]; then
    unfiltered lsf -R --links --files-only --files-from-raw "$2" --format stp --time-format unix "$1"
  elif [ -e "$1" ]; then
    stat -c '%s;%Y;' "$1"
  fi >"$scratch/here" && sort "$scratch/here"
}

# without NAMES FILE: the stamps or entries of all other files.
without() {
  dropped=$1 awk -F ';' 'BEGIN { while ((getline name <ENVIRON["dropped"]) > 0) is_dropped[name] }
    !(substr($0, length($1 $2) + 3) in is_dropped)' "$2"
}

# stamp_draft PREFIX: the files that it takes over from that copy keep their stamps, so an edit meanwhile still shows.
stamp_draft() {
  stamps_of "$held/data" "$held/data.files" >"$scratch/stamps" || return
  if [ -s "$scratch/same" ]; then
    lines only "$1.files" "$scratch/same" >"$scratch/stale" && without "$scratch/stale" "$1.stamps" >>"$scratch/stamps"
  fi && sort -u "$scratch/stamps" >"$held/data.stamps"
}

# find_edits PREFIX DATA: names them in $scratch/edited.
find_edits() {
  stamps_of "$2" "$1.files" >"$scratch/stamps" && lines also "$scratch/stamps" "$1.stamps" | names >"$scratch/intact" || return
  if [ -d "$2" ]; then cat "$1.files"; else echo; fi | lines only - "$scratch/intact" >"$scratch/edited"
}
is_intact() { [ -e "$state.stamps" ] && find_edits "$state" "$path" && [ ! -s "$scratch/edited" ]; }

# forget_edits PREFIX DATA: takes them off the copy's record, as if the source had changed them.
forget_edits() {
  [ -e "$1.stamps" ] || { stamps_of "$2" "$1.files" >"$scratch/stamps" && write "$1.stamps" <"$scratch/stamps"; } || return
  find_edits "$@" || return
  [ -s "$scratch/edited" ] || return 0
  rm -f "$1.fingerprint" || return
  if [ -d "$2" ] && [ "$shape" != archive ]; then without "$scratch/edited" "$1.listing"; fi | write "$1.listing"
}

forget_all_edits() {
  for each in "$state.copies"/*/data.files; do
    [ ! -e "$each" ] || forget_edits "${each%.files}" "${each%.files}" || return
  done
  forget_edits "$state" "$path" && mv "$scratch/edited" "$scratch/edited-path" || return
  [ -s "$scratch/edited-path" ] || return 0
  edits=$path
  [ ! -d "$path" ] || edits="$(grep -ac '' "$scratch/edited-path") of the files in $path, such as $(head -n 1 "$scratch/edited-path"),"
  edits="$edits had been changed or deleted on the volume. This job reads the source's, and changed files go to $state.edited."
}

# Someone may have meant the edits, so they are kept.
set_edits_aside() {
  [ -s "$scratch/edited-path" ] || return 0
  if [ -d "$path" ]; then
    move_files --files-from-raw "$scratch/edited-path" "$path" "$state.edited" && remove_files "$path" "$scratch/edited-path"
  else
    mkdir -p "$state.edited" && mv -f "$path" "$state.edited/"
  fi && : >"$scratch/edited-path"
}
