# For a job whose folder earlier jobs may have had. It starts among their checkpoints only if it is to go on from them,
# and must then get further. TAO_RUN_EARLIER is refuse or continue, and empty once the job has run.

tao_began=tao-logs/$TAO_JOB_ID/.began tao_had_begun=''
tao_checkpoint_names='\.(pth?|ckpt|safetensors|distcp|keras|h5|hdf5|nemo|tlt|msgpack)$|checkpoint|ckpt|snapshot'
tao_checkpoint_names="$tao_checkpoint_names|(^|[^a-z])(last|latest|state|resume)([^a-z]|\$)"

# TIME|SIZE|PATH of what a program that names no checkpoint might load as one.
tao_likely_checkpoints() (
  cd "$TAO_RESULTS_ROOT" || exit
  find . -path '*/tao-logs' -prune -o -path ./tao-checkpoints -prune -o -path ./.tao -prune -o \
    -type f ! -path './metrics-*.jsonl' -exec stat -c '%y|%s|%n' {} + | grep -aiE "$tao_checkpoint_names" | sort
) 2>/dev/null

# Those that this job would resume from or hand on. TAO's of step 0 has untrained weights, and its link goes with it.
# shellcheck disable=SC2086 # The variable is a pattern.
tao_checkpoints_met() (
  cd "${TAO_RUN_TRAINS_IN:-$TAO_RESULTS_ROOT}" || exit
  if [ -n "$TAO_RUN_TRAINS_IN" ]; then
    set -- model_epoch_*.pth
    [ "$*" = model_epoch_000_step_00000.pth ] || stat -L -c '%y|%s|%n' -- "$@" $TAO_RUN_RESUMES_FROM
  elif [ -n "$TAO_RUN_CHECKPOINTS" ]; then
    tao_ranking pattern | sed 's/|[^|]*|/|/'
  elif [ -n "$TAO_RUN_REPEATS" ] || [ "$TAO_RUN_EARLIER" = continue ]; then
    tao_likely_checkpoints
  fi
) 2>/dev/null

# A hook knows the steps, and so is not misled by a finished model that is saved once more.
tao_reached() {
  if [ -s "$TAO_RESULTS_ROOT/$tao_saves/index" ]; then
    cut -d' ' -f1,2 "$TAO_RESULTS_ROOT/$tao_saves/index" | sort -u
  else
    tao_checkpoints_met
  fi
}

# The job may have saved before a suspension, or rank 0 before this rank has started.
tao_has_begun() {
  [ -n "$TAO_RUN_UPLOAD_TO" ] || { [ -e "$TAO_RESULTS_ROOT/$tao_began" ]; return; }
  [ -n "$(tao_rclone cat "$TAO_RUN_UPLOAD_TO/$tao_began")" ]
}

tao_mark_begun() {
  echo "$TAO_RUN_POD" >"$TAO_RESULTS_ROOT/$tao_began"
  [ -z "$TAO_RUN_UPLOAD_TO" ] || tao_rclone copyto --no-check-dest "$TAO_RESULTS_ROOT/$tao_began" "$TAO_RUN_UPLOAD_TO/$tao_began"
} 2>/dev/null

# shellcheck disable=SC2317 # These replace the wrapper's own.
tao_disown_checkpoints() {
  tao_report_checkpoint() { :; }
  tao_send_saves() { :; }
  tao_list_files() { :; }
}

tao_check_earlier() {
  [ -n "$TAO_RUN_EARLIER" ] || return 0
  tao_met=$(tao_checkpoints_met | head -n 1 | cut -d'|' -f3-)
  ! tao_has_begun || { tao_had_begun=1 && return 0; }
  if [ -n "$tao_met" ] && [ "$TAO_RUN_EARLIER" = refuse ]; then
    tao_disown_checkpoints
    tao_refuse EarlierCheckpoint "${tao_met#./} was in ${TAO_RUN_TRAINS_IN:-${TAO_RUN_UPLOAD_TO:-$TAO_RESULTS_ROOT}} before this job"
    return
  fi
  [ "$NODE_RANK" != 0 ] || tao_mark_begun
  return 0
}

tao_note_earlier() {
  [ "$NODE_RANK" = 0 ] || return 0
  tao_likely_checkpoints >"$tao_work/likely-before"
  [ "$TAO_RUN_EARLIER" != continue ] || [ -n "$tao_had_begun$TAO_RUN_TRAINS_IN" ] || tao_reached >"$tao_work/reached-before"
} 2>/dev/null

tao_is_no_further() { [ -s "$tao_work/reached-before" ] && ! tao_reached | grep -qavxF -f "$tao_work/reached-before"; }

# A script that is new to the folder may still have loaded what it found there, and chosen that as its model.
tao_hands_on_what_it_found() {
  [ -n "$TAO_RUN_EARLIER" ] && [ -z "$tao_had_begun" ] && [ -s "$tao_work/likely-before" ] || return
  tao_chosen=$(tao_own_checkpoint) && [ -n "$tao_chosen" ] || return
  tao_chosen=$(tao_likely_checkpoints | grep -aF -- "|./$tao_chosen") || return
  ! printf '%s\n' "$tao_chosen" | grep -qavxF -f "$tao_work/likely-before"
}

# part-action.sh judges TAO.
tao_judge_earlier() {
  tao_is_no_further || tao_hands_on_what_it_found || return 0
  tao_disown_checkpoints
  tao_refuse AlreadyTrained 'the job got no further than the checkpoints that it found'
}

tao_report_earlier() {
  [ -e "$tao_work/likely-before" ] || return 0
  [ -z "$({ tao_likely_checkpoints && cat "$tao_work/likely-before" "$tao_work/likely-before"; } | sort | uniq -u)" ] ||
    echo saved_any=1
}
