# list-data.sh READER PATH...: reports each path's fingerprint, from the names, sizes and times of its files.
# It may run in the job's image, so GNU's tools and busybox's must give the same.

reader=$1 && shift
entries=/tao/work/entries found=/tao/work/found number=0
. /tao/config/fingerprint.sh
export TZ=UTC0

# Another job may have fetched it as an input. See copies.sh.
# shellcheck disable=SC2016
hold='umask 0; [ ! -d "$1" ] || [ "${1%.readers}" = "$1" ] || echo path 2>/dev/null >"$1/$0"; exit 0'
hold_inputs_above() {
  above=$path
  while [ -n "$above" ]; do
    for state in "${above%/*}/.tao-${above##*/}" "$above/.tao-root"; do
      [ -d "$state.readers" ] || continue
      sh -c "$hold" "$reader" "$state.readers"
      [ -e "$state.listing" ] && [ ! -e "$state.fingerprint" ] && return 1 # It is being changed.
    done
    above=${above%/*}
  done
}

# No path holds two slashes, so they tell an entry from the rest of a name that has a line break.
list_path() {
  [ -d "$path" ] || { [ -f "$path" ] && stat -L -c '//;%s;%y;' "$path"; return; }
  (cd "$path" && find -L . \( -name '.tao-*' -o -name lost+found \) -prune -exec sh -c "$hold" "$reader" {} \; \
    -o -type f -exec stat -L -c '//;%s;%y;%n' {} +)
}

# shellcheck disable=SC2016
entry_rules='
  $1 != "//" { printf "//%s", $0; next }
  { printf "\n%s", $0; files++; size += $2; if (!newest && $3 !~ /^1970-01-01 00:00:0/) newest = 1 }'

for path; do
  fingerprint='' files='' size='' newest=''
  if [ ! -e "$path" ]; then
    echo "tao: NoPath: $number"
  else
    # Some file systems give all files the time 0, and sizes alone tell too little.
    if ! { hold_inputs_above && list_path >"$found" && take_fingerprint "$entry_rules" "$found"; }; then
      fingerprint='' files='' size=''
    elif [ "$newest" = - ] && [ "$files" != 0 ]; then
      fingerprint=''
    fi
    newest='' && report_data "$number"
  fi
  number=$((number + 1))
done
