# Finds the fetched files that were changed or deleted on the volume, so that no job takes them for the source's.
# A stamp is SIZE;TIME;NAME, and an input that is a single file has no name. copies.sh has the terms.

# stamps_of DATA NAMES
stamps_of() {
  if [ -d "$1" ]; then
    [ ! -s "$2" ] || unfiltered lsf -R --links --files-only --files-from-raw "$2" --format stp --time-format unix "$1"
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

is_single_file() { head -n 1 "$1.stamps" | grep -aqx '[0-9]*;[-0-9]*;'; }

# find_edits PREFIX DATA: names them in $scratch/edited.
find_edits() {
  stamps_of "$2" "$1.files" >"$scratch/stamps" && lines also "$scratch/stamps" "$1.stamps" | names >"$scratch/intact" || return
  if is_single_file "$1"; then echo; else cat "$1.files"; fi | lines only - "$scratch/intact" >"$scratch/edited"
}
is_intact() { [ -e "$state.stamps" ] && find_edits "$state" "$path" && [ ! -s "$scratch/edited" ]; }

# forget_edits PREFIX DATA: takes them off the copy's record, as if the source had changed them.
forget_edits() {
  [ -e "$1.stamps" ] || { stamps_of "$2" "$1.files" >"$scratch/stamps" && write "$1.stamps" <"$scratch/stamps"; } || return
  find_edits "$@" || return
  [ -s "$scratch/edited" ] || return 0
  rm -f "$1.fingerprint" || return
  if ! is_single_file "$1" && [ "$shape" != archive ]; then without "$scratch/edited" "$1.listing"; fi | write "$1.listing"
}

forget_all_edits() {
  for each in "$state.copies"/*/data.files; do
    [ ! -e "$each" ] || forget_edits "${each%.files}" "${each%.files}" || return
  done
  forget_edits "$state" "$path" && mv "$scratch/edited" "$scratch/edited-path" || return
  [ -s "$scratch/edited-path" ] || return 0
  edits=$path
  is_single_file "$state" || edits="$(grep -ac '' "$scratch/edited-path") of the files in $path, such as $(head -n 1 "$scratch/edited-path"),"
  edits="$edits had been changed or deleted on the volume. This job reads the source's, and changed files go to $state.edited."
}

# in_the_way FOLDER NAMES: the files and links that have one of the names, lie below one, or stand where one needs a folder.
in_the_way() {
  unfiltered lsf -R --links --files-only --exclude '/.tao-*/**' --exclude '/lost+found/**' "$1" >"$scratch/here" &&
    wanted=$2 awk '
      function plain(name) { sub(/\.rclonelink$/, "", name); return name }
      function parent(name) { return sub(/\/[^\/]*$/, "", name) ? name : "" }
      BEGIN {
        while ((getline name <ENVIRON["wanted"]) > 0) {
          is_wanted[name = plain(name)] = 1
          while ((name = parent(name)) != "") is_folder[name] = 1
        }
      }
      plain($0) in is_folder { print; next }
      { for (name = plain($0); name != ""; name = parent(name)) if (name in is_wanted) { print; next } }' "$scratch/here"
}

# remove_empty_folders FOLDER NAMES: those that stand where a file is to go.
remove_empty_folders() {
  # shellcheck disable=SC2016
  sed 's/\.rclonelink$//; /./!d' "$2" | tr '\n' '\0' | (cd "$1" &&
    xargs -0 sh -c 'for each; do [ ! -d "$each" ] || find "./$each" -depth -type d -exec rmdir {} +; done' sh) 2>/dev/null
  return 0
}

# set_aside DATA NAMES: someone may have meant the edits, so whatever has taken those files' places is kept.
set_aside() {
  if ! grep -aq . "$2"; then
    mkdir -p "$state.edited" && rm -rf "$state.edited/${path##*/}" && mv -T "$1" "$state.edited/${path##*/}"
    return
  fi
  in_the_way "$1" "$2" >"$scratch/aside" || return
  if [ -s "$scratch/aside" ]; then
    mkdir -p "$state.edited" && in_the_way "$state.edited" "$scratch/aside" >"$scratch/replaced" &&
      remove_files "$state.edited" "$scratch/replaced" && remove_empty_folders "$state.edited" "$scratch/aside" &&
      move_files --files-from-raw "$scratch/aside" "$1" "$state.edited" || return
  fi
  remove_files "$1" "$2" && remove_empty_folders "$1" "$2"
}

set_edits_aside() {
  [ -s "$scratch/edited-path" ] || return 0
  set_aside "$path" "$scratch/edited-path" && : >"$scratch/edited-path"
}

# rescue_additions DATA: a copy begins with the source's files alone, so a job has written all the others.
rescue_additions() {
  [ -d "$1" ] && [ -e "$1.stamps" ] && ! is_single_file "$1" || return 0
  local_names "$1" >"$scratch/present" && lines only "$scratch/present" "$1.files" >"$scratch/added" || return
  [ -s "$scratch/added" ] || return 0
  set_aside "$1" "$scratch/added" &&
    edits=${edits:-"An earlier job had added files to its copy of $path. They are now in $state.edited."}
}

# rescue_edits DATA: of a copy that is about to be deleted. Its job took it for $path, and cannot have known.
rescue_edits() {
  [ -e "$1.stamps" ] && [ -e "$1" ] || return 0
  find_edits "$1" "$1" || return
  [ -s "$scratch/edited" ] || return 0
  rm -f "$1.fingerprint" && set_aside "$1" "$scratch/edited" &&
    edits=${edits:-"An earlier job had changed or deleted files in its copy of $path. This job reads the source's, and changed files go to $state.edited."}
}
