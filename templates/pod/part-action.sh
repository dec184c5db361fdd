# For a TAO command: stops its trainer rather than its launcher, resumes a training from this job's own checkpoint,
# and tells work that was done from an exit code of 0.

. /tao/config/records.sh
. /tao/config/checkpoints.sh
tao_job_file=$TAO_RUN_ACTION_FOLDER/.tao-airflow-job

# The launcher dies on SIGTERM, and its trainer then dies of the closed pipe before it has said or saved all.
tao_launches_trainer() {
  case $(tr '\0' ' ' <"/proc/$1/cmdline") in *"$TAO_RUN_LAUNCHER "*) ;; *) return 1 ;; esac
  grep -qs -e '--config-nam[e]' /proc/[0-9]*/cmdline
}

# The newest file that TAO would resume from.
# shellcheck disable=SC2012,SC2086 # The variable is a pattern, and busybox's find cannot sort by time.
tao_resumable() { (cd "$TAO_RUN_ACTION_FOLDER" && ls -1dtL -- $TAO_RUN_RESUMES_FROM | head -n 1) 2>/dev/null; }

# A checkpoint is a zip file, which ends with the checksums of all that it holds.
tao_signature() { [ -z "$1" ] || tail -c 65536 "$TAO_RUN_ACTION_FOLDER/$1" | md5sum | cut -c 1-32; }

# Whether there is a checkpoint other than the one that this job found. A bucket does not keep the times of files.
tao_job_has_saved() {
  set -- "$(tao_resumable)"
  [ -n "$1" ] || return
  [ "$(tao_signature "$1")" != "$tao_found" ] || [ "$TAO_RUN_ACTION_FOLDER/$1" -nt "$tao_job_file" ]
}

# Sets tao_before_job and tao_found: the status lines and the checkpoint that were there before the first attempt.
tao_read_job_file() {
  read -r tao_owner tao_before_job tao_found 2>/dev/null <"$tao_job_file" &&
    [ "$tao_owner" = "$TAO_RUN_FIRST_ATTEMPT" ] && return
  tao_before_job='' tao_found=''
  return 1
}

# TAO saves when it crashes, also before the first step, and would then resume from those weights whatever the spec.
tao_drop_untrained() {
  set -- "$TAO_RUN_ACTION_FOLDER"/model_epoch_*.pth
  [ $# != 1 ] || [ "${1##*/}" != model_epoch_000_step_00000.pth ] || rm -f "$TAO_RUN_ACTION_FOLDER"/*_latest.pth
}

# A checkpoint that was cut short would fail every later attempt. The link moves first, so that all ranks choose alike.
tao_set_aside_torn() {
  while tao_newest=$(tao_resumable) && tao_newest=$TAO_RUN_ACTION_FOLDER/$tao_newest && [ -f "$tao_newest" ] &&
    tao_torn=$(readlink -f "$tao_newest") && tao_is_torn "$tao_torn"; do
    tao_whole=''
    for tao_file in "$TAO_RUN_ACTION_FOLDER"/model_epoch_*.pth; do tao_is_torn "$tao_file" || tao_whole=${tao_file##*/}; done
    case $tao_newest:$tao_whole in
    *_latest.pth:?*)
      [ -L "$tao_newest" ] || { tao_torn=$tao_newest.torn && cp "$tao_newest" "$tao_torn"; }
      ln -s "$tao_whole" "$tao_newest.$TAO_RUN_POD" && mv -f "$tao_newest.$TAO_RUN_POD" "$tao_newest" || return 0
      mv "$tao_torn" "${tao_torn%.torn}.torn"
      ;;
    *) mv "$tao_torn" "$tao_torn.torn" && rm -f "$tao_newest" || return 0 ;;
    esac
    echo "tao: warning: the checkpoint ${tao_torn%.torn} was cut short, and is set aside as *.torn"
  done
}

# Sets tao_last and tao_previous to the paths of the two furthest numbered checkpoints.
tao_find_last_two() {
  tao_last='' tao_previous=''
  for tao_file in "$TAO_RUN_ACTION_FOLDER"/model_epoch_*[0-9].pth; do
    [ ! -f "$tao_file" ] || tao_previous=$tao_last tao_last=$tao_file
  done
}

# Some networks cannot resume from what they saved after an epoch's last batch. A file that is saved anew is used again.
tao_set_aside_refused() {
  tao_find_last_two
  printf '%s\n' "$TAO_RUN_REFUSED" | grep -qxF -- "-|${tao_last#"$TAO_RESULTS_ROOT"/}" && [ ! -e "$tao_last.refused" ] || return 0
  for tao_link in "$TAO_RUN_ACTION_FOLDER"/*_latest.pth; do
    [ -n "$tao_previous" ] || { rm -f "$tao_link" && continue; }
    ln -s "${tao_previous##*/}" "$tao_link.$TAO_RUN_POD" && mv -f "$tao_link.$TAO_RUN_POD" "$tao_link"
  done
  mv "$tao_last" "$tao_last.refused" &&
    tao_warn "The checkpoint ${tao_last##*/} is set aside as *.refused, as $tao_failed_to_load."
}

# TAO also saves as it crashes, and under the same name if it has made no step.
tao_tidy_up() {
  [ -n "$tao_resumed" ] && [ "$tao_code" != 0 ] && ! grep -qs '"step"' "$tao_work/reports" || return 0
  tao_find_last_two
  [ "$tao_last" = "$tao_resumed" ] || return 0
  printf 'resumed=-|%s\nspare=%s\n' "${tao_last#"$TAO_RESULTS_ROOT"/}" "${tao_previous:+1}${TAO_RUN_RETRY#This job}" >"$tao_work/resumed"
}

tao_start_training() {
  [ -n "$TAO_RUN_RESUMES_FROM" ] || return 0
  ! tao_read_job_file || { tao_set_aside_refused; tao_set_aside_torn; }
  [ "$TAO_RUN_EARLIER" != continue ] || tao_set_aside_torn
  tao_drop_untrained
  if [ -n "$TAO_RUN_FIRST_ATTEMPT" ] && ! tao_read_job_file; then
    tao_found=$(tao_signature "$(tao_resumable)")
    if [ -n "$tao_found" ]; then
      echo "tao: the training goes on from the earlier checkpoints in $TAO_RUN_ACTION_FOLDER"
      TAO_RUN_RESUME_FROM=$(readlink -f "$TAO_RUN_ACTION_FOLDER/$(tao_resumable)") && export TAO_RUN_RESUME_FROM
    fi
    [ "${NODE_RANK:-0}" = 0 ] && mkdir -p "$TAO_RUN_ACTION_FOLDER" &&
      echo "$TAO_RUN_FIRST_ATTEMPT $(tao_count_records) $tao_found" >"$tao_job_file"
  elif tao_job_has_saved; then
    tao_find_last_two
    case $TAO_RUN_RESUMES_FROM in *_latest.pth) tao_resumed=$tao_last ;; esac
    # A later attempt's spec prefers this to the checkpoint that it names.
    TAO_RUN_RESUME_FROM=$(readlink -f "$TAO_RUN_ACTION_FOLDER/$(tao_resumable)")
    export TAO_RUN_RESUME_FROM TAO_RESUME_FROM="${TAO_RESUME_FROM-$TAO_RUN_RESUME_FROM}"
  elif [ -n "$TAO_RUN_RETRY" ]; then
    tao_warn_in_status "$TAO_RUN_RETRY starts over from nothing, as TAO has saved no whole checkpoint."
  fi
} 2>/dev/null

# Prints why the work was not done although the command exited 0. It reads only files and variables of the pod, so that
# the job's own shell can ask before it runs post_commands.
tao_why_not_done() {
  [ -e /tao/work/status-before ] || return 0
  tao_last=$(tao_new_records | grep -aE "$TAO_RUN_STARTED|[Ff]inished successfully|\"status\": \"SUCCESS\"" | tail -n 1)
  if [ -z "$tao_last" ]; then
    # The launcher takes a SIGINT for success, also before its trainer has written a line.
    tail -n 40 "$TAO_RESULTS_ROOT/tao-logs/$TAO_JOB_ID/$TAO_RUN_POD.log" 2>/dev/null |
      grep -qa 'Command was interrupted' && echo Interrupted
  elif printf '%s\n' "$tao_last" | grep -qaE "$TAO_RUN_STARTED"; then
    echo Interrupted
  elif [ -n "$TAO_RUN_RESUMES_FROM" ] && tao_read_job_file && [ -n "$tao_found" ] && ! tao_job_has_saved; then
    echo AlreadyTrained
  fi
}

tao_judge_action() {
  case $(tao_why_not_done) in
  Interrupted) tao_refuse Interrupted "the command exited 0, but $TAO_RUN_STATUS_FILE does not say that it finished" ;;
  AlreadyTrained) tao_refuse AlreadyTrained "$TAO_RUN_ACTION_FOLDER/$(tao_resumable) is an earlier job's" ;;
  esac
}
