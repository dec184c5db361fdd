# shellcheck disable=SC2030,SC2031,SC2086 # Each loop sets its own variable, and some lists are of process ids.
# Tells whoever watches the log what the output does not show. `busy`: this is no hang, whatever the job's timeouts count.
# `still`: the pod has shown no sign of life for TAO_RUN_STILL seconds, and for ten times its longest pause. `alive` undoes that.

tao_life=$tao_work/life

# Prints the files that have grown since the last look: any that is open for writing, and any in the results.
tao_grown_files() {
  true >"$tao_life/looking"
  {
    for tao_pid in $tao_all; do find "/proc/$tao_pid/fd" -type l -perm -200 -exec readlink {} ';'; done | grep -a '^/' |
      tr '\n' '\000' | xargs -0 stat -L -c '%F %s %n' --
    find "$TAO_RESULTS_ROOT" -name tao-logs -prune -o -type f -newer "$tao_life/looked" -exec stat -c '%F %s %n' {} +
  } | sed -n 's/^regular file //p' | grep -av ' /tao/work/hook/\|/wandb/' >"$tao_life/sizes"
  mv "$tao_life/looking" "$tao_life/looked"
  awk '{ file = substr($0, length($1) + 2) } FILENAME == ARGV[2] && $1 > size[file] + 0 { print file } { size[file] = $1 }
    END { for (file in size) print size[file], file >ARGV[1] }' "$tao_life/known" "$tao_life/sizes"
}

tao_has_checkpoint_among() {
  while IFS='' read -r tao_file; do
    case $tao_file in *tfevents* | *.db | *.sqlite*) continue ;; esac
    ! tao_has_checkpoint_suffix "$tao_file" && ! tao_has_checkpoint_suffix "${tao_file%.*}" && tao_is_text "$tao_file" || return 0
    printf '%s\n' "${tao_file#"$TAO_RESULTS_ROOT"/}" | grep -qE -- "${TAO_RUN_CHECKPOINTS:-^/\$}" && return
  done
  return 1
}

# The main thread, whose stack alone is known, sleeps, and no thread can be waiting for a GPU.
tao_works_in_threads() {
  case ${tao_line##*) } in S*) ! find "/proc/$tao_pid/fd" -type l -exec readlink {} ';' | grep -q '^/dev/nvidia' ;; *) false ;; esac
}

# A wait for a GPU or a peer can use a whole core, but needs no new memory. Where no stack can tell, the core counts.
tao_is_computing() {
  for tao_pid in $tao_all; do
    read -r tao_line <"/proc/$tao_pid/stat" || continue
    tao_may_spin=0
    [ -z "$TAO_RUN_HAS_GPUS" ] || ! tao_answers_with_stacks "$tao_pid" || tao_works_in_threads || tao_may_spin=1
    echo "$tao_pid $tao_may_spin $(sed -n 's/^[rw]char: //p' "/proc/$tao_pid/io" | tr '\n' ' ')" "|${tao_line##*) }"
  done >"$tao_life/counts"
  awk -F'|' -v tick="$TAO_RUN_TICK" '
    { split($1, own, " "); split($2, stat, " "); cpu = stat[12] + stat[13] + stat[14] + stat[15]; id = own[1] }
    FILENAME == ARGV[2] && id in cpus && own[3] + own[4] - bytes[id] > 100000 * tick { found = 1 }
    FILENAME == ARGV[2] && id in cpus && cpu - cpus[id] > 10 * tick && (!own[2] || stat[8] - faults[id] > 2 * tick) { found = 1 }
    { cpus[id] = cpu; faults[id] = stat[8]; bytes[id] = own[3] + own[4] }
    END { exit !found }' "$tao_life/counted" "$tao_life/counts"
  set -- $?
  mv "$tao_life/counts" "$tao_life/counted"
  return "$1"
}

# A loop that polls is elsewhere once in a while, so three of twenty samples must differ from the usual one.
tao_do_stacks_move() {
  for tao_pid in $tao_all; do
    tao_answers_with_stacks "$tao_pid" || continue
    mkdir "$tao_work/hook/asking" || continue
    true >"$tao_work/hook/stacks"
    for _ in 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20; do kill -URG "$tao_pid" && tao_nap 0.03; done
    awk -v kept="$tao_life/usual-$tao_pid" '
      /^Stack/ { count++ } /^  File/ { stacks[count] = stacks[count] $0 }
      END {
        getline usual <kept
        for (at in stacks) if (++seen[stacks[at]] > most) { most = seen[stacks[at]]; commonest = stacks[at] }
        for (at in stacks) others += stacks[at] != (usual == "" ? commonest : usual)
        print commonest >kept
        exit others < 3
      }' "$tao_work/hook/stacks"
    set -- $?
    rmdir "$tao_work/hook/asking"
    [ "$1" != 0 ] || return 0
  done
  return 1
}

# The cheap signs come first.
tao_shows_life() {
  [ ! -e "$tao_work/gpus-worked" ] || ! rm "$tao_work/gpus-worked" || return 0
  tao_before=$tao_now tao_now=$(stat -L -c %s "$tao_copy" "$tao_work/reports" "$TAO_METRICS_FILE" "$TAO_RUN_STATUS_FILE")
  [ "$tao_now" = "$tao_before" ] && [ -z "$tao_grown" ] && ! tao_is_computing || return 0
  [ -n "$TAO_RUN_HAS_TIMEOUT" ] || [ -z "$(tao_grown_files)" ] || return 0
  [ "$tao_quiet" -ge $((TAO_RUN_STILL / 6)) ] && tao_do_stacks_move
}

# It counts its own turns, so that neither a changed clock nor a frozen machine makes a pause.
tao_watch_life() {
  read -r tao_self _ </proc/self/stat
  tao_quiet=0 tao_limit=$TAO_RUN_STILL tao_now=''
  while sleep "$TAO_RUN_TICK"; do
    tao_all=$(tao_descendants "$tao_self" $tao_helpers "$(cat "$tao_work/helpers")") tao_grown=''
    if [ -n "$TAO_RUN_HAS_TIMEOUT" ]; then
      tao_grown=$(tao_grown_files)
      if [ -e "$tao_work/commanding" ]; then
        [ -z "$tao_grown" ] || ! printf '%s\n' "$tao_grown" | tao_has_checkpoint_among || tao_send busy
        continue
      fi
      [ "$tao_quiet" -ge "$tao_limit" ] || tao_send busy
    fi
    if [ "$tao_limit" = 0 ] || ! tao_has awk; then
      tao_quiet=-1
    elif tao_shows_life; then
      [ "$tao_quiet" -lt "$tao_limit" ] || tao_send alive
      [ $((10 * tao_quiet)) -le "$tao_limit" ] || tao_limit=$((10 * tao_quiet))
      tao_quiet=0
    elif [ $((tao_quiet += TAO_RUN_TICK)) -ge "$tao_limit" ]; then
      tao_send "still $tao_quiet"
    fi
  done
}

tao_start_life() {
  mkdir -p "$tao_life" && (cd "$tao_life" && touch looked known counted) || return 0
  { exec >/dev/null 2>&1 4>&-; tao_watch_life; } &
  tao_helpers="$tao_helpers $!"
}
