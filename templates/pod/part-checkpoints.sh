# Finds the checkpoints of a job's own code: those that `checkpoint` matches, and those that a hook has listed.

. "$tao_config/checkpoints.sh"

tao_set_aside=tao-checkpoints/set-aside/$TAO_JOB_ID

tao_has_index() { [ -s "$TAO_RESULTS_ROOT/$tao_saves/index" ]; }

tao_move_aside() { mkdir -p "$(dirname "$tao_set_aside/$1")" && mv -T -- "$1" "$tao_set_aside/$1"; } 2>/dev/null

# Moved, it cannot mislead a program that looks for its newest checkpoint itself. Before this job has run, though,
# another may be saving it just then.
tao_pass_over() {
  [ "$NODE_RANK" = 0 ] || return 0
  if [ -n "$TAO_RUN_RETRY" ] && [ "$2" != "$tao_failed_to_load" ] && tao_move_aside "$1"; then
    tao_warn "The checkpoint $1 is passed over, as $2. It is now in $tao_set_aside."
  else
    tao_warn "The checkpoint $1 is passed over, as $2."
  fi
}

# Starting over would write over a checkpoint that may yet be good.
tao_keep_refused() {
  printf '%s\n' "$TAO_RUN_REFUSED" | while IFS='|' read -r _ tao_path; do
    [ "$NODE_RANK" != 0 ] || ! tao_move_aside "$tao_path" || tao_warn "$tao_path is now in $tao_set_aside."
  done
}

# What is there before the job has run is an earlier job's, and counts as less far than all that this one saves.
tao_note_earlier_jobs() {
  [ -z "$TAO_RUN_RETRY" ] && [ "$NODE_RANK" = 0 ] && [ ! -e "$tao_saves/found" ] || return 0
  tao_found=$(tao_ranking pattern | sed 's/|[^|]*|[^|]*|/|/')
  [ -z "$tao_found" ] || { mkdir -p "$tao_saves" && printf '%s\n' "$tao_found" >"$tao_saves/found"; }
}

tao_resume_by() (
  cd "$TAO_RESULTS_ROOT" || exit
  [ "$1" != pattern ] || tao_note_earlier_jobs
  tao_resume=$(tao_choose tao_pass_over "$1")
  [ -n "$tao_resume" ] || [ -z "$TAO_RUN_REFUSED" ] || [ "$1" = index ] || tao_keep_refused >&2
  printf '%s\n' "$tao_resume"
)

tao_find_resume() {
  tao_has awk || { [ -z "$TAO_RUN_CHECKPOINTS" ] || tao_warn 'The image has no awk, so no checkpoint is looked for.'; return 0; }
  if [ -s "$tao_work/not-restored" ]; then
    while IFS='|' read -r tao_why tao_path; do tao_pass_over "$tao_path" "$tao_why"; done <"$tao_work/not-restored"
  fi
  tao_hooked='' tao_resume=''
  # The hook chooses for itself, once it knows which of the job's trainings it is in.
  ! tao_has_index || { tao_hooked=$(tao_resume_by index) && rm -f "$tao_work/resumed"; }
  [ -z "$TAO_RUN_CHECKPOINTS" ] || tao_resume=$(tao_resume_by pattern)
  if [ -n "${TAO_RESUME_FROM+set}" ]; then
    rm -f "$tao_work/resumed"
  elif [ -n "$tao_resume" ]; then
    export TAO_RESUME_FROM="$TAO_RESULTS_ROOT/$tao_resume"
    echo "tao: TAO_RESUME_FROM is $TAO_RESUME_FROM"
  elif [ -z "$TAO_RUN_RETRY" ] || [ -n "$tao_hooked" ]; then
    return 0
  elif [ -n "$TAO_RUN_CHECKPOINTS" ] || tao_has_index; then
    tao_warn "$TAO_RUN_RETRY starts over from nothing, as it has no whole checkpoint."
  else
    tao_warn_in_status "$TAO_RUN_RETRY starts over from nothing, unless the program finds a checkpoint itself. With \`checkpoint\` it is given one."
  fi
  return 0
}

tao_furthest() (cd "$TAO_RESULTS_ROOT" && tao_ranking "$1" | tao_first_whole : | cut -d'|' -f2- | grep -a .)

# A complete job hands on what `checkpoint` matches, or else the model that a hook saw the script choose. Any other
# names where it would resume.
tao_own_checkpoint() {
  if [ "$tao_code" = 0 ] && [ -z "$TAO_RUN_CHECKPOINTS" ]; then
    IFS='' read -r tao_path <"$tao_work/hook/model" && [ -e "$TAO_RESULTS_ROOT/$tao_path" ] && printf '%s\n' "$tao_path"
  elif [ "$tao_code" = 0 ] || ! tao_has_index || ! tao_furthest index; then
    [ -z "$TAO_RUN_CHECKPOINTS" ] || tao_furthest pattern
  fi
} 2>/dev/null

# STAMP|STEP|PATH of the checkpoints that are left, the furthest first. Only a hook knows a step.
tao_list_saves() (
  cd "$TAO_RESULTS_ROOT" || exit
  {
    ! tao_has_index || tao_ranking index
    [ -z "$TAO_RUN_CHECKPOINTS" ] || tao_ranking pattern
    sed 's/^/|||/' "$tao_work/hook/model"
  } | awk -F'|' -v index_file="$tao_saves/index" -v model="$tao_work/hook/model" '
    BEGIN {
      while ((getline <index_file) > 0) { split($0, words, " "); sub(/^[^ ]+ [0-9]+ [a-z]+ /, ""); step[$0] = words[2] }
      if ((getline path <model) > 0 && (getline <(model "-step")) > 0) step[path] = $0
    }
    { path = substr($0, length($1 $2 $3) + 4) }
    $3 == "" && !seen[path]++ && ++count <= 1000 { printf "\t%s|%s|%s", $1, step[path], path }'
)

# With them goes how far the volume's clock is ahead of this node's.
tao_send_saves() {
  [ "$NODE_RANK" = 0 ] && tao_listed=$(tao_list_saves) && [ -n "$tao_listed" ] || return 0
  tao_ahead=$(touch "$tao_copy" && echo $(($(stat -c %Y "$tao_copy") - $(date +%s))))
  tao_send "c ${tao_ahead:-0}$tao_listed"
  tao_sent_metrics=1
}

tao_tidy_up() {
  if [ "$tao_code" = 0 ]; then tao_remove_hooks_saves; elif [ -z "$tao_stopped" ]; then tao_put_back_refused; fi
} 2>/dev/null

# All but the one that is handed on, and the last if `rerun --resume` would have no other.
tao_remove_hooks_saves() {
  tao_has_index && { [ "$NODE_RANK" = 0 ] || [ -n "$TAO_RUN_UPLOAD_TO" ]; } || return 0
  tao_kept=$(tao_own_checkpoint)
  tao_last=$(cd "$TAO_RESULTS_ROOT" && tao_ranking index "$(tail -n 1 "$tao_saves/index" | cut -d' ' -f1)" | cut -d'|' -f4-)
  ! printf '%s\n' "$tao_last" | grep -qav '^tao-checkpoints/' || tao_last=''
  # Those that a retry has left in the bucket.
  [ "$NODE_RANK" != 0 ] || cut -d' ' -f4- "$TAO_RESULTS_ROOT/$tao_saves/index" | grep -a "^$tao_saves/" |
    while IFS='' read -r tao_path; do [ -e "$TAO_RESULTS_ROOT/$tao_path" ] || printf '%s\n' "$tao_path"; done >>"$tao_work/outdated"
  for tao_path in "$TAO_RESULTS_ROOT/$tao_saves"/*/*; do
    case ${tao_path#"$TAO_RESULTS_ROOT"/} in "$tao_kept" | "$(printf '%s\n' "$tao_last" | head -n 1)") ;; *) rm -rf "$tao_path" ;; esac
  done
}

# It failed without them too.
tao_put_back_refused() (
  cd "$TAO_RESULTS_ROOT" && [ "$NODE_RANK" = 0 ] && [ -z "$(tao_own_checkpoint)" ] || exit 0
  printf '%s\n' "$TAO_RUN_REFUSED" | grep -vxF -- "$TAO_RUN_DIVERGED" | while IFS='|' read -r _ tao_path; do
    [ -e "./$tao_path" ] || mv -T -- "$tao_set_aside/$tao_path" "$tao_path"
  done
)
