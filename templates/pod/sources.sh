# Looks for, and downloads, the input that fetch.sh has at hand: $address, $shape, $base, $other and $name.
# shellcheck disable=SC2086 # $brief and the like are lists of options.

brief='--retries 1 --low-level-retries 5'
bulk="--transfers ${RCLONE_TRANSFERS:-16} --stats 30s --stats-one-line --stats-log-level NOTICE"

# What rclone prints is read here, so the job's own wishes for its log do not apply.
unset RCLONE_USE_JSON_LOG RCLONE_LOG_FILE RCLONE_LOG_FORMAT RCLONE_SYSLOG RCLONE_LOG_SYSTEMD RCLONE_PROGRESS RCLONE_QUIET
rclone() { sh /tao/config/rclone.sh "$@"; }
# The job's own filters have shaped the listing, and rclone refuses them beside a list of files.
unfiltered() (
  unset RCLONE_INCLUDE RCLONE_EXCLUDE RCLONE_FILTER RCLONE_INCLUDE_FROM RCLONE_EXCLUDE_FROM RCLONE_FILTER_FROM RCLONE_FILES_FROM \
    RCLONE_FILES_FROM_RAW RCLONE_EXCLUDE_IF_PRESENT RCLONE_MIN_SIZE RCLONE_MAX_SIZE RCLONE_MIN_AGE RCLONE_MAX_AGE RCLONE_MAX_DEPTH
  rclone "$@"
)
last_error() { rclone last-error "$errors"; }

. /tao/config/hubs.sh

# The stamp is the checksum, so the same bytes uploaded again are no change. Where the listing has none, it is the time.
# shellcheck disable=SC2016
object_rules='
  until != "" && $2 "" > until "" { next }
  { files++; size += $1; if ($2 "" > newest) newest = $2 "" }
  { print $1 ";" ($3 == "" ? $2 : $3) ";" (named ? substr($0, length($1 $2 $3) + 4) : "") }'
described='--files-only --use-server-modtime --format sthp --time-format unixnano'

# fingerprint_objects [TIME]: of all in $objects, or of those that are no newer.
fingerprint_objects() {
  take_fingerprint "$object_rules" "$objects" -v until="$1" -v named="$([ "$shape" != folder ] || echo 1)"
}

find_in_bucket() {
  if [ "$shape" != folder ]; then
    # Asked for by its own address, an object that cannot be reached is taken for a folder.
    printf '%s\n' "${base##*/}" | unfiltered lsf $brief $described --no-traverse --files-from-raw - "${base%/*}/" >"$objects" || return 2
  elif [ -z "$1" ]; then
    rclone lsf $brief $described -R "${base%/}/" >"$objects" || return 2
  fi
  fingerprint_objects || return 2
  [ ! -s "$objects" ] || return 0
  rclone lsf $brief "${base%/}/" >"$listing" || return 2
  [ -s "$listing" ] || return 1
  [ "$shape" != either ] || { shape=folder && find_in_bucket "$@"; return; }
  [ "$shape" = folder ] || { why='is a folder, so its address must end in a slash' && return 3; }
}

# look [briefly]: returns 0 if the input is there, 1 if it is not, and more if that cannot be told. $why says more.
# Unless brief, it takes the fingerprint.
look() {
  why='does not exist' commit='' && : >"$objects"
  ! is_on_hub || { find_on_hub && fingerprint_hub_files; return; }
  find_in_bucket "$@" 2>"$errors"
  set -- $?
  [ "$1" = 2 ] || return "$1"
  grep -q 'directory not found' "$errors" && return 1
  why="cannot be read: $(last_error)"
  return 2
}

is_on_hub() { case $address in hf://* | ngc://*) ;; *) false ;; esac }
# Whether the address itself names one state.
is_fixed() { printf '%s\n' "$address" | grep -q '^ngc://\|^hf://[^@]*@[0-9a-f]\{40\}\(/\|$\)'; }

# has_files_of FINGERPRINT NEWEST: whether that state can still be fetched. Files that came later are left out.
has_files_of() {
  [ "$fingerprint" = "$1" ] && return
  [ "$shape" = folder ] && ! is_on_hub && fingerprint_objects "$2" && [ "$fingerprint" = "$1" ]
}

# After a download: returns 1 if a file has changed or gone since `look`, and 2 if that cannot be told.
is_unchanged() {
  ! is_on_hub || return 0
  set -- "$fingerprint" "$files" "$size" "$newest"
  mv "$entries" "$entries.fetched" || return 2
  look || { [ $? = 1 ] && return 1 || return 2; }
  lines only "$entries.fetched" "$entries" >"$listing" && mv "$entries.fetched" "$entries" || return 2
  fingerprint=$1 files=$2 size=$3 newest=$4
  [ ! -s "$listing" ]
}

# download FOLDER: leaves the input, which `look` has found, as FOLDER/data. Of a folder, only what $scratch/new names.
download() {
  [ "$shape" != folder ] || [ -s "$scratch/new" ] || { mkdir -p "$1/data"; return; }
  case $address:$shape in
  hf://*:folder) folder=$name awk '{ print ENVIRON["folder"] $0 }' "$scratch/new" >"$listing" && download_from_hub "$1" ;;
  hf://* | ngc://*) download_from_hub "$1" ;;
  *:folder)
    few=$([ $(($(grep -ac '' "$scratch/new") * 10)) -ge "$files" ] || echo --no-traverse)
    unfiltered copy $bulk $few --use-server-modtime --files-from-raw "$scratch/new" "$base" "$1/data" && mkdir -p "$1/data"
    ;;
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
