# contents.sh save|check RESULTS ID: keeps the time and size of each file that the attempt left, or compares them with
# those of today. Files that were added since do not count.

results=$2 kept=$2/tao-logs/$3/.contents now=/tao/work/contents-now before=/tao/work/contents-before
export LC_ALL=C TZ=UTC0

rclone() { sh /tao/config/rclone.sh "$@" --retries 1 --low-level-retries 3 </dev/null; }

# TIME|SIZE|PATH. A link counts as what it leads to, and one that leads nowhere as absent.
list() {
  case $results in
  /*) (cd "$results" && find . -path '*/tao-logs' -prune -o -path ./.tao -prune -o \
    -type f -exec stat -c '%Y|%s|%n' {} + -o -type l -exec sh -c 'stat -L -c "%Y|%s|%n" "$@" 2>/dev/null; exit 0' sh {} +) ;;
  *) rclone lsf -R --files-only --use-server-modtime --format tsp --separator '|' --exclude 'tao-logs/**' --exclude '/.tao/**' "$results/" ;;
  esac >"$now"
}

copy() {
  case $results in
  /*) cat "$1" >"$2" ;;
  *) rclone copyto --no-check-dest "$1" "$2" ;;
  esac
}

refuse() { printf 'tao: Lost: %s\n' "$1" && exit 0; }

# The last line shows that the list is whole.
if [ "$1" = save ]; then
  list && echo end >>"$now" && copy "$now" "$kept"
  exit
fi
copy "$kept" "$before" 2>/dev/null && [ "$(tail -n 1 "$before")" = end ] || refuse 'the folder, or the list of its files, is gone'
list && echo end >>"$now" || exit
sort -u "$before" | sort - "$now" "$now" | uniq -u >/tao/work/contents-lost || exit
lost=$(head -n 1 /tao/work/contents-lost | cut -d'|' -f3-)
[ ! -s /tao/work/contents-lost ] || refuse "${lost#./} is gone or was changed"
echo 'tao: Whole'
