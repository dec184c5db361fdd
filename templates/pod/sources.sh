# Looks for, and downloads, the input that fetch.sh has at hand: $address, $shape, $base, $other and $name.
# shellcheck disable=SC2086 # $brief and the like are lists of options.

brief='--retries 1 --low-level-retries 5'
bulk="--transfers ${RCLONE_TRANSFERS:-16} --stats 30s --stats-one-line --stats-log-level NOTICE"

# What rclone prints is read here, so the job's own wishes for its log do not apply.
unset RCLONE_USE_JSON_LOG RCLONE_LOG_FILE RCLONE_LOG_FORMAT RCLONE_SYSLOG RCLONE_LOG_SYSTEMD RCLONE_PROGRESS RCLONE_QUIET
rclone() { sh /tao/config/rclone.sh "$@"; }
last_error() { rclone last-error "$errors"; }

. /tao/config/hubs.sh

find_in_bucket() {
  if [ "$shape" != folder ]; then
    # Asked for by its own address, an object that cannot be reached is taken for a folder.
    printf '%s\n' "${base##*/}" | rclone lsf $brief --files-only --no-traverse --files-from-raw - "${base%/*}/" >"$listing" || return 2
    [ ! -s "$listing" ] || return 0
  fi
  rclone lsf $brief "${base%/}/" >"$listing" || return 2
  [ -s "$listing" ] || return 1
  [ "$shape" != either ] || shape=folder
  [ "$shape" = folder ] || { why='is a folder, so its address must end in a slash' && return 3; }
}

# Returns 0 if the input is there, 1 if it is not, and more if that cannot be told. $why says more.
look() {
  why='does not exist' commit=''
  case $address in hf://* | ngc://*) find_on_hub; return ;; esac
  find_in_bucket 2>"$errors"
  set -- $?
  [ "$1" = 2 ] || return "$1"
  grep -q 'directory not found' "$errors" && return 1
  why="cannot be read: $(last_error)"
  return 2
}

# download FOLDER: leaves the input, which `look` has found, as FOLDER/data.
download() {
  case $address:$shape in
  hf://* | ngc://*) download_from_hub "$1" ;;
  *:folder) rclone copy $bulk --use-server-modtime "$base" "$1/data" && mkdir -p "$1/data" ;;
  *) rclone copyto $bulk "$base" "$1/data" ;;
  esac
}

# unpack FOLDER: turns the archive FOLDER/data into a folder. $why says what is wrong with it.
unpack() {
  zipped=''
  [ "$(head -c 2 "$1/data" | od -An -tx1 | tr -d ' ')" != 1f8b ] || zipped=z
  if ! tar "-tv${zipped}f" "$1/data" >"$listing" 2>"$errors"; then
    why="is no readable archive: $(last_error)" && return 1
  fi
  # tar lists such names with their start cut off, and says so. Links that only lead downwards cannot lead out.
  unsafe=$(grep -i 'removing leading' "$errors" || grep -E '(^|[ /])\.\.(/|$)| -> /|^[bcp]' "$listing")
  if [ -n "$unsafe" ]; then
    why="has a device, or a name or link that is absolute or holds '..': $(printf '%s\n' "$unsafe" | head -n 1)"
    return 1
  fi
  mkdir "$1/unpacked" && tar "-xo${zipped}f" "$1/data" -C "$1/unpacked" && rm "$1/data" || return 2
  chmod -R u+w,u-s,+rwX "$1/unpacked" || return 2
  stem=${address##*/} && stem=${stem%.tgz} && stem=${stem%.tar.gz} && stem=${stem%.tar}
  if [ "$(ls -A "$1/unpacked")" = "$stem" ] && [ -d "$1/unpacked/$stem" ]; then
    mv "$1/unpacked/$stem" "$1/data"
  else
    mv "$1/unpacked" "$1/data"
  fi || return 2
}
