# Has the job's Python processes load sitecustomize.py, which has a folder of its own, to hide no module.

tao_start_hooks() {
  [ -z "$TAO_RUN_SCRIPT$TAO_RUN_COPY" ] || PATH=$tao_user_path python3 "$tao_config/hook_path.py" >/dev/null
  mkdir -p "$tao_work/hook" && cat "$tao_config/sitecustomize.py" >"$tao_work/hook/sitecustomize.py" &&
    true >"$tao_work/hook/stacks" && export PYTHONPATH="$tao_work/hook${PYTHONPATH:+:$PYTHONPATH}" TAO_RUN_WRAPPER=$$
} 2>/dev/null

# A process that has closed the hook's file may have given its number to a file of its own.
tao_answers_with_stacks() {
  for tao_link in "/proc/$1"/fd/[0-9] "/proc/$1"/fd/[0-9][0-9]; do [ "$tao_link" -ef "$tao_work/hook/stacks" ] && return; done
  return 1
}

# A hook that is training sees the stop by itself, and saves. Its file says until when to wait for its next step.
tao_is_saving() {
  for tao_file in "$tao_work"/hook/training-*; do
    read -r tao_until <"$tao_file" && kill -0 "${tao_file##*-}" && [ "$1" -lt "$tao_until" ] && return
  done
  return 1
} 2>/dev/null

tao_await_save() {
  while tao_now=$(date +%s) && [ "$tao_now" -lt $((tao_stopped + TAO_RUN_GRACE - 2)) ] && tao_is_saving "$tao_now"; do
    tao_nap 0.1
  done
}
