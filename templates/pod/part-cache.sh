# For a job with `cache`: lists what it leaves, so that a later job can tell whether all of that is still there.

tao_list_results() {
  [ "$NODE_RANK" != 0 ] || sh "$tao_config/contents.sh" save "${TAO_RUN_UPLOAD_TO:-$TAO_RESULTS_ROOT}" "$TAO_JOB_ID"
} >/dev/null 2>&1
