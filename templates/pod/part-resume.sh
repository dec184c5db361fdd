# Gives the command the newest of the checkpoints that TAO_RUN_CHECKPOINTS matches in the results folder.

. "$tao_config/checkpoints.sh"

# Of those from the same second, the one with the highest number.
tao_newest_checkpoint() (
  IFS='' && cd "$TAO_RESULTS_ROOT" || exit
  # shellcheck disable=SC2086 # The variable is a pattern.
  stat -L -c '%Y %n' -- $TAO_RUN_CHECKPOINTS | sort -rV | while read -r tao_line; do
    [ -d "${tao_line#* }" ] || ! tao_is_torn "${tao_line#* }" || continue
    printf '%s\n' "${tao_line#* }" && break
  done
) 2>/dev/null

tao_find_resume() {
  tao_resume=$(tao_newest_checkpoint)
  [ -n "$tao_resume" ] && [ -z "${TAO_RESUME_FROM+set}" ] || return 0
  export TAO_RESUME_FROM="$TAO_RESULTS_ROOT/$tao_resume"
  echo "tao: TAO_RESUME_FROM is $TAO_RESUME_FROM"
}
