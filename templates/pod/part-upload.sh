# Uploads the results folder to TAO_RUN_UPLOAD_TO while the command runs, and once more when it has ended.

tao_upload() { sh "$tao_config/upload.sh" "$@"; }

# What was restored is not sent back: by then another rank may have uploaded a newer version.
tao_upload remember || tao_note=ResultsNotWritable

tao_start_upload() {
  { tao_forked; exec sh "$tao_config/upload.sh" repeat "$tao_copy"; } 3>&- 4>&- &
  tao_await_fork
  tao_uploader=$! tao_helpers="$tao_helpers $!"
}

tao_finish_upload() {
  [ "$tao_note" != Replaced ] || return 0
  [ -z "$tao_uploader" ] || { kill "$tao_uploader" && wait "$tao_uploader"; } 2>/dev/null
  tao_patience=$TAO_RUN_UPLOAD_PATIENCE
  [ -z "$tao_stopped" ] || tao_patience=10
  tao_upload finish "$tao_patience" "${tao_waited:-0}" && return
  tao_failure="the results could not be uploaded to $TAO_RUN_UPLOAD_TO: $(cat "$tao_work/upload/why")"
  # A command that failed keeps its own cause.
  if [ "$tao_code" = 0 ]; then tao_refuse UploadFailed "$tao_failure"; else echo "tao: warning: $tao_failure"; fi
}

tao_upload_log() { tao_upload log "$tao_copy" >/dev/null 2>&1; }
tao_keep_report() { tao_upload report "$tao_work/last-report"; }
