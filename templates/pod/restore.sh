# restore.sh REMOTE: a retry's results. Of each series of checkpoints it fetches the furthest whole one, and those that
# this one names, such as the best so far. All other files are fetched as they are.

remote=$1 scratch=/tao/work/restore
export LC_ALL=C TZ=UTC0
. /tao/config/checkpoints.sh
mkdir -p "$scratch" && cd /tao/work/results || exit

rclone() { sh /tao/config/rclone.sh "$@" </dev/null; }
as_filters() { sed 's/[][\\*?{}]/\\&/g; s|.*|/&\n/&/**|'; }
fetch() { printf '%s\n' "$1" | as_filters >"$scratch/filters" && rclone copy --include-from "$scratch/filters" "$remote/" .; }

# The files' own times take a request each, and are needed only to tell an earlier job's checkpoints from this one's.
list() {
  set -- --use-server-modtime
  [ ! -e "$tao_saves/found" ] || set --
  rclone lsf -R --files-only --format tsp --separator '|' --exclude '/tao-logs/**' "$@" "$remote/" >"$scratch/list"
}

# Prints SERIES|FLAW|PATH of those that belong to a series.
rank() {
  for source in ${TAO_RUN_CHECKPOINTS:+pattern} index; do tao_rank_listed "$source" <"$scratch/list"; done |
    cut -d'|' -f2- | grep -av '^|'
}

fetch_furthest() {
  while IFS='|' read -r series why path; do
    if grep -qxF -- "$series" "$scratch/served"; then
      [ -n "$why" ] || true >/tao/work/older-in-bucket
    elif [ -n "$why" ]; then
      printf '%s|%s\n' "$why" "$path" >>/tao/work/not-restored
    else
      fetch "$path" || return
      # The wrapper finds the same, and says so.
      if [ -n "$(tao_flaw_of "$path")" ] || is_refused "$path"; then continue; fi
      printf '%s\n' "$series" >>"$scratch/served"
      for file in "./$path" "./$path"/*.json "./$path/meta.pt"; do
        [ ! -f "$file" ] || head -c 20000000 "$file" | tr -c ' -~' '\n' | grep '[0-9]'
      done >>"$scratch/words"
    fi
  done <"$scratch/ranked"
  return 0
}

is_refused() { printf '%s\n' "$TAO_RUN_REFUSED" | cut -d'|' -f2- | grep -qxF -- "$1"; }

fetch_named() {
  while IFS='|' read -r _ why path; do
    [ -z "$why" ] && [ ! -e "$path" ] || continue
    # As a whole name: checkpoint-10 is not checkpoint-100.
    grep -qE -- "(^|/)$(printf %s "${path##*/}" | sed 's/[][\\^$.|?*+(){}]/\\&/g')([^0-9]|\$)" "$scratch/words" || continue
    fetch "$path" || return
  done <"$scratch/ranked"
}

# From the list that upload-links.sh keeps. After a success the bucket has a copy in a link's place.
link_folders() {
  [ -e "$links" ] || return 0
  while IFS='' read -r link && IFS='' read -r target; do
    case $link/ in */../* | ./) continue ;; ./*) ;; *) continue ;; esac
    folder=$(cd "${link%/*}" && cd "$target" && pwd -P) 2>/dev/null || continue
    case $folder/ in "$(pwd -P)/${link#./}"/*) ;; "$(pwd -P)"/*) rm -rf "$link" && ln -s "$target" "$link" || return ;; esac
  done <"$links"
}

links=$tao_saves/links-${NODE_RANK:-0}
true >"$scratch/served" && true >"$scratch/words"
fetch "$tao_saves/index
$tao_saves/found" && list || exit
rank >"$scratch/ranked"
{ echo '/tao-logs/**' && echo '/tao-checkpoints/set-aside/**' && cut -d'|' -f3- "$scratch/ranked" | as_filters; } >"$scratch/others"
rclone copy --exclude-from "$scratch/others" "$remote/" . && fetch_furthest || exit
[ ! -e "$links" ] || sed 's|/*$||' "$links" >>"$scratch/words"
fetch_named && link_folders && cut -d'|' -f3- "$scratch/list" >/tao/work/found-in-bucket && rm -rf "$scratch"
