# shellcheck disable=SC2154 # The variables are those of upload.sh.
# Links to folders, which a bucket cannot hold. A retry needs them as links, and whoever takes the results needs the files.

# Keeps a list among the results, from which restore.sh makes them again. Each link's line is followed by its target's.
list_links() {
  # shellcheck disable=SC2016 # The inner shell expands them.
  each_file -type l ! -path "*$newline*" -exec sh -c \
    'for link; do [ ! -d "$link" ] || printf "%s\n%s\n" "$link" "$(readlink "$link" | head -n 1)"; done' sh {} + >"$state/links"
  set -- "$tao_saves/links-${NODE_RANK:-0}"
  if [ ! -s "$state/links" ]; then
    rm -f "$1"
  elif [ "$(cat "$state/links")" != "$(cat "$1")" ]; then
    mkdir -p "$tao_saves" && cat "$state/links" >"$1"
  fi
} 2>/dev/null

# After a success, the files behind them. Outside the results only what has changed counts, and so no data set.
survey_linked() (
  [ "$last" = success ] && root=$(pwd -P) || exit 0
  while IFS='' read -r start && read -r _; do
    target=$(cd "$start" && pwd -P) || continue
    start=$start/
    case $root/ in "${target%/}"/*) continue ;; esac
    case $target in "$root"/*) survey ;; *) survey -newer /tao/work/began ;; esac
  done <"$state/links"
)
