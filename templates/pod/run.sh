#!/bin/sh
# The main container's first process. It runs "$@", masks credentials in its output, keeps a copy of that output
# beside the results, passes a stop on to the trainer, and reports how it all ended in the termination message.
# POSIX sh only. Names start with tao_ so that they cannot change the user's variables.

tao_stopped='' tao_note='' tao_helpers='' tao_signalled='' tao_lines='' tao_relayed='' tao_detail=''
tao_sent_metrics='' tao_gpu_fault='' tao_readers='' tao_turns=0
trap tao_on_stop TERM INT
tao_on_stop() {
  [ -n "$tao_stopped" ] || tao_stopped=$(date +%s || echo 1)
  tao_interrupted=1
  rm -f /tao/work/running
  [ -e /tao/work/stopped ] || true 2>/dev/null >/tao/work/stopped
}

tao_user_path=$PATH
PATH=$PATH:/usr/local/bin:/usr/bin:/bin
tao_config=/tao/config tao_work=/tao/work
tao_logs=${TAO_RUN_LOGS_IN:-$TAO_RESULTS_ROOT}/tao-logs/$TAO_JOB_ID
tao_copy=$tao_logs/$TAO_RUN_POD.log

tao_has() { command -v "$1" >/dev/null 2>&1; }
tao_default() { eval "export $1=\"\${$1-\$2}\""; }
tao_nap() { sleep "$1" 2>/dev/null || sleep 1; }
tao_warn_in_status() { printf '!%s\n' "$1" >>"$tao_work/reports"; } 2>/dev/null
tao_warn() { tao_warn_in_status "$1"; printf 'tao: warning: %s\n' "$1"; }
tao_refuse() { tao_note=$1 && printf 'tao: %s\n' "$2" && return 1; }

# Tells whoever watches the log something that is not the job's output: on the real stderr, and behind a mark.
# The runtime would mix a long line with the job's own, so that goes in pieces, which an empty one ends.
tao_send() {
  if [ ${#1} -le 900 ]; then
    printf '@tao-status:%s@%s\n' "$TAO_JOB_ID" "$1"
  else
    { printf '%s\n' "$1" | fold -b -w 3500 && echo; } |
      while LC_ALL=C IFS='' read -r tao_piece; do printf '@tao-status:%s@+%s\n' "$TAO_JOB_ID" "$tao_piece"; done
  fi >&3
}

# A child that was just forked still has this shell's trap, and would lose a signal. So it says when it has dropped that.
tao_forked() { true 2>/dev/null >"$tao_work/forked"; }
tao_await_fork() {
  tao_tries=0
  until rm "$tao_work/forked" 2>/dev/null || [ $((tao_tries += 1)) -gt 2000 ]; do :; done
}

# tao_await_helper PID FILE: gives a helper, which may never end, three seconds to write that file.
tao_await_helper() {
  tao_helpers="$tao_helpers $1" tao_tries=0
  until [ -e "$2" ] || [ -n "$tao_stopped" ] || [ $((tao_tries += 1)) -gt 30 ]; do
    sleep 0.1 2>/dev/null || { sleep 1 && tao_tries=$((tao_tries + 9)); }
  done
}

# tao_descendants PID...: the wrapper's living descendants, without those and theirs.
tao_descendants() {
  tao_spared=" $* " tao_below=" $$ " tao_known=''
  until [ "$tao_known" = "$tao_below" ]; do
    tao_known=$tao_below
    for tao_stat in /proc/[0-9]*/stat; do
      read -r tao_line <"$tao_stat" || continue
      tao_parent=${tao_line##*) } && tao_parent=${tao_parent#[!Z] }
      case $tao_spared$tao_below in *" ${tao_line%% *} "*) continue ;; esac
      case $tao_below in *" ${tao_parent%% *} "*) tao_below="$tao_below${tao_line%% *} " ;; esac
    done
  done
  echo "${tao_below#" $$ "}"
} 2>/dev/null

# Signals each child of $1 once; fails if there is none.
tao_signal_children() {
  set -- "$1" "$2" 1
  for tao_stat in /proc/[0-9]*/stat; do
    read -r tao_line 2>/dev/null <"$tao_stat" || continue
    case ${tao_line##*) } in [!Z]" $1 "*) ;; *) continue ;; esac
    case " $tao_helpers " in *" ${tao_line%% *} "*) continue ;; esac
    set -- "$1" "$2" 0
    tao_signal "${tao_line%% *}" "$2"
  done
  return "$3"
}

# A shell does not pass signals on, so its children get one too. Other programs' children, such as data loaders, are
# left to their parent: it needs them to save a checkpoint.
tao_signal() {
  case " $tao_signalled " in *" $2$1 "*) return ;; esac
  if [ "$2" = TERM ] && tao_is_fed "$1"; then
    case " $tao_readers " in *" $1 "*) ;; *) tao_readers="$tao_readers $1" ;; esac
    return
  fi
  tao_signalled="$tao_signalled $2$1"
  read -r tao_program <"/proc/$1/comm"
  case $tao_program in
  sh | bash | dash | ash) kill -STOP "$1" && tao_signal_children "$1" "$2" ;;
  *) tao_launches_trainer "$1" && tao_signal_children "$1" "$2" && return ;;
  esac
  kill "-$2" "$1"
  kill -CONT "$1"
} 2>/dev/null

# Whether it reads another's output, as tee does, or did so a moment ago. Without it, the trainer's next print would fail.
# shellcheck disable=SC2010 # Only the links' targets are looked at.
tao_is_fed() {
  tao_pipe=$(readlink "/proc/$1/fd/0") && [ "${tao_pipe%%:*}" = pipe ] || return
  ! ls -l /proc/[0-9]*/fd/[12] | grep -qF "$tao_pipe" || eval "tao_fed_$1=$((tao_turns + 10))"
  eval "[ $tao_turns -lt \${tao_fed_$1:-0} ]"
}

tao_signal_all() {
  tao_turns=$((tao_turns + 1))
  for tao_reader in $tao_readers; do [ ! -e "/proc/$tao_reader" ] || tao_signal "$tao_reader" TERM; done
  tao_signal_children $$ TERM
}

# tao_await_end PID. A stop is passed on, once any hook has saved.
tao_await_end() {
  while tao_interrupted='' && [ -z "$tao_stopped" ]; do
    wait "$1"
    tao_waited=$?
    [ -n "$tao_interrupted" ] || return 0
  done
  tao_await_save
  while tao_signal_all && true >"$tao_work/signalled" && kill -0 "$1"; do tao_nap 0.05; done 2>/dev/null
  tao_wait "$1"
}

# A launcher may die on SIGTERM and leave its trainer to us. That gets the rest of the grace period.
tao_await_orphans() {
  while tao_signal_all; do
    [ -n "$tao_stopped" ] || [ $tao_turns -lt 100 ] || tao_signal_children $$ KILL
    tao_nap 0.1
  done
}

tao_start_log() {
  if ! { mkdir -p "$tao_logs" && true >>"$tao_copy"; }; then
    tao_copy=$tao_work/log
    tao_refuse ResultsNotWritable "the results folder $TAO_RESULTS_ROOT cannot be written by user $(id -u)"
  fi
  # Held open, so that the copy can be put back if the job empties its results folder.
  true 2>/dev/null <"$tao_copy" && exec 5<"$tao_copy"
  mkfifo "$tao_work/out" || exit 1
  # The exit keeps both ends of the pipe under one subshell, which a stop then passes over.
  (tao_mask <"$tao_work/out" | tee -a "$tao_copy"; exit) &
  tao_logger=$! tao_helpers=$!
  exec 3>&2 4>&1 >"$tao_work/out" 2>&1
}

tao_end_log() {
  exec >&4 2>&3
  { sleep 30 && kill "$tao_logger"; } >/dev/null 2>&1 &
  tao_wait "$tao_logger"
  rm -f "$tao_work/out"
  tao_finish_copy 2>/dev/null
}

tao_finish_copy() {
  [ -e "$tao_copy" ] || { mkdir -p "$tao_logs" && cat <&5 >"$tao_copy"; } || return
  # If tee failed, as on a full volume, the copy's length says nothing about the output's.
  [ "$tao_waited" != 1 ] || return
  [ -z "$(tail -c 1 "$tao_copy")" ] || echo | tee -a "$tao_copy"
  tao_lines=$(wc -l <"$tao_copy")
}

# After a stop, the shell's own "Terminated" would only add a line that the job did not print.
tao_wait() {
  while tao_interrupted=''; do
    if [ -n "$tao_stopped" ]; then wait "$1" 2>/dev/null; else wait "$1"; fi
    tao_waited=$?
    [ -n "$tao_interrupted" ] || return 0
  done
}

tao_prepare() {
  [ -z "$TAO_RUN_PREPARE" ] || sh -e "$tao_config/prepare.sh" ||
    tao_refuse ResultsNotWritable "the job's folders and files could not be made in $TAO_RESULTS_ROOT"
}

tao_run() {
  if [ -n "$TAO_RUN_SCRIPT" ]; then
    set -- "$(command -v bash || echo sh)" -c "trap '$TAO_RUN_ON_TERM' TERM; $1"
  fi
  # In a process group of its own, `kill 0` reaches neither us nor the log. The shell between leads that group, so that
  # `kill -- -$$` does not find one, and it does not print how the command ended.
  # shellcheck disable=SC2016
  tao_lead='trap : HUP QUIT TERM USR1 USR2; export TAO_RUN_PARENT=$$; exec 6>&2 2>/dev/null; (PATH=$0; exec "$@" 2>&6 6>&-); exit'
  set -- /bin/sh -c "$tao_lead" "$tao_user_path" "$@"
  ! tao_has setsid || set -- setsid "$@"
  echo "$tao_helpers" >"$tao_work/helpers"
  true >"$tao_work/running" && true >"$tao_work/commanding" && true >"$tao_work/began"
  (tao_forked; exec "$@") 3>&- 4>&- 5<&- &
  tao_await_fork
  [ -z "$tao_stopped" ] || tao_on_stop
  tao_await_end $!
  tao_code=$tao_waited
  rm -f "$tao_work/commanding"
}

# Python, and with it PyTorch, fails for a user id that has neither a name nor these variables.
tao_name_user() {
  ! id -un >/dev/null 2>&1 || return 0
  export USER="${USER:-tao}"
  export LOGNAME="${LOGNAME:-$USER}"
  [ "${HOME:-/}" != / ] || { mkdir -p "$tao_work/home" && export HOME="$tao_work/home"; }
}

tao_oom_kills() { grep -sh '^oom_kill ' /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; }

# Whether a file at or below $1 was written after the file $2.
tao_is_newer() {
  { stat -c '%y 1' "$2" && find -L "$1" -type f -exec stat -L -c '%y 0' {} +; } | LC_ALL=C sort | tail -n 1 | grep -q ' 0$'
}

tao_report_checkpoint() {
  tao_checkpoint=$(tao_own_checkpoint)
  for tao_file in "${TAO_RUN_STATUS_FILE%/*}"/*_latest.pth "$TAO_RESULTS_ROOT"/*_latest.pth; do
    tao_relative=${tao_file#"$TAO_RESULTS_ROOT"/}
    [ -z "$tao_checkpoint" ] && [ "$tao_relative" != "$tao_file" ] && [ -e "$tao_file" ] && tao_checkpoint=$tao_relative
  done
  cat "$tao_work/resumed"
  if [ -n "$tao_checkpoint" ]; then
    printf 'checkpoint=%s\n' "$tao_checkpoint"
    ! tao_is_newer "$TAO_RESULTS_ROOT/$tao_checkpoint" "$tao_work/began" || echo saved=1
  fi
  [ -n "$tao_cut_short" ] && [ -e "$tao_work/began" ] && [ -n "$tao_checkpoint$TAO_RUN_CHECKPOINTS" ] || return 0
  [ -n "$tao_checkpoint" ] && tao_is_newer "$TAO_RESULTS_ROOT/$tao_checkpoint" "$tao_work/stopped"
  echo "saved_on_stop=$((!$?))"
}

tao_report() {
  echo "lines=${tao_lines##* }"
  echo "stopped=${tao_cut_short:+1}"
  echo "note=$tao_note"
  [ -z "$tao_detail" ] || printf 'detail=%s\n' "$(printf '%s\n' "$tao_detail" | tao_mask | head -c 600)"
  [ -z "$tao_gpu_fault" ] || printf 'gpu_fault=%.200s\n' "$tao_gpu_fault"
  [ -z "$tao_relayed" ] || echo "relayed=$tao_relayed"
  [ "$(tao_oom_kills)" = "$tao_earlier_kills" ] || echo oom=1
  [ -z "$tao_sent_metrics" ] || echo metrics=1
  cat "$tao_work/pins-digest"
  tao_report_earlier
  tao_report_checkpoint
  for tao_file in "$tao_work/last-status" "$tao_work/last-metrics"; do
    [ -s "$tao_file" ] && printf 'status=%s\n' "$(head -c 2500 "$tao_file")" && break
  done
}

# TAO_RUN_PARTS names the parts that this job needs. These stand in for the others.
tao_mask() { cat; }
tao_claim_results() { :; }
tao_release_results() { :; }
tao_check_earlier() { :; }
tao_note_earlier() { :; }
tao_judge_earlier() { :; }
tao_report_earlier() { :; }
tao_start_life() { :; }
tao_hold_data() { :; }
tao_check_host() { :; }
tao_check_gpus() { :; }
tao_start_gpus() { :; }
tao_stop_gpus() { :; }
tao_unpack_code() { :; }
tao_start_hooks() { :; }
tao_answers_with_stacks() { false; }
tao_await_save() { :; }
tao_install_requirements() { :; }
tao_find_resume() { :; }
tao_own_checkpoint() { :; }
tao_tidy_up() { :; }
tao_send_saves() { :; }
tao_start_metrics() { :; }
tao_stop_metrics() { :; }
tao_end_reports() { :; }
tao_await_ranks() { :; }
tao_leave_ranks() { :; }
tao_set_up_launcher() { :; }
tao_end_launcher() { :; }
tao_start_heartbeat() { :; }
tao_start_status() { :; }
tao_stop_status() { :; }
tao_judge_status() { :; }
tao_note_deaths() { :; }
tao_judge_script() { :; }
tao_find_doubt() { :; }
tao_launches_trainer() { false; }
tao_start_training() { :; }
tao_judge_action() { :; }
tao_list_files() { :; }
tao_start_upload() { :; }
tao_finish_upload() { :; }
tao_upload_log() { :; }
tao_list_results() { :; }
# The report names what is handed on, and the pod may be deleted before anyone has read it.
tao_keep_report() { cat "$tao_work/last-report" >"${tao_copy%.log}.report"; }
for tao_part in $TAO_RUN_PARTS; do . "$tao_config/part-$tao_part.sh"; done

tao_code=1 tao_earlier_kills=$(tao_oom_kills)
tao_start_log
tao_start_life
if [ -z "$tao_note" ] && tao_claim_results && tao_check_earlier && tao_prepare && tao_check_host && tao_check_gpus &&
  tao_unpack_code && tao_hold_data && tao_set_up_launcher && tao_await_ranks && tao_install_requirements &&
  tao_find_resume && [ -z "$tao_stopped" ]; then
  tao_note_earlier
  tao_name_user
  tao_start_hooks
  tao_start_heartbeat
  tao_start_training
  tao_start_status
  tao_start_metrics
  tao_start_upload
  tao_start_gpus
  tao_run "$@"
fi
tao_cut_short=$tao_stopped
tao_note_deaths
tao_await_orphans
tao_stop_gpus
tao_stop_status
tao_stop_metrics
if [ -n "$tao_cut_short" ]; then
  # A trainer that saves a checkpoint and exits 0 has not finished its work.
  [ "$tao_code" != 0 ] && [ -n "$tao_waited" ] || tao_code=143
elif [ "$tao_code" = 0 ] && tao_judge_script "$@"; then
  tao_judge_status && tao_judge_action && tao_judge_earlier || tao_code=1
fi
tao_end_launcher || tao_code=1
[ -z "$TAO_RUN_EXIT_CODE_FILE" ] || echo "$tao_code" >"$TAO_RUN_EXIT_CODE_FILE"
tao_tidy_up
tao_finish_upload || [ "$tao_code" != 0 ] || tao_code=1
[ "$tao_code" != 0 ] || tao_leave_ranks
tao_end_reports
tao_end_log
tao_upload_log
[ ! -e "$tao_work/began" ] || tao_list_files
[ "$tao_code" != 0 ] || { tao_find_doubt; tao_list_results; }
tao_report 2>/dev/null | tee "$tao_work/last-report" 2>/dev/null >/dev/termination-log
[ "$tao_code" != 0 ] || tao_keep_report >/dev/null 2>&1
tao_release_results
exit "$tao_code"
