# For a command that is a shell script: finds a crash that the script has hidden. bash-env.sh does the watching.

export TAO_RUN_BASH_ENV="${BASH_ENV-}" TAO_RUN_COPY="$tao_copy" BASH_ENV="$tao_config/bash-env.sh"

# Prints the line with which a shell or Hydra tells of a death, or the error that ends the output of a program which
# nothing has watched. That decides only if the script tests no result at all.
# shellcheck disable=SC2016 # These are patterns.
tao_last_sign_of_crash() (
  export LC_ALL=C
  tao_text=$(printf '%s\n' "$@"; set -f; for tao_word in $(printf '%s\n' "$@" | tr ";\"'" '   '); do
    case $tao_word in *.sh) cat "$tao_word" ;; esac
  done)
  ! printf '%s\n' "$tao_text" | grep -av 'tao_code\|TAO_RUN_ON_TERM\|NODE_RANK" = 0\|/tao/' | sed 's/|| exit//' |
    grep -qE '\|\||\$\?|PIPESTATUS|(^|[; ])(if|while|until|kill|timeout) ' || exit 0
  tao_tail=$(tao_flush_copy && tail -c 65536 "$tao_copy" | tail -n 25)
  printf '%s\n' "$tao_tail" | grep -aE '^(.*: line [0-9]+: +[0-9]+ )?(Segmentation fault|Bus error|Aborted|Illegal instruction|Killed)( *$| +\(core|  )|^Set the environment variable HYDRA_FULL_ERROR' && exit
  [ ! -e "$tao_work/hook/watched" ] && printf '%s\n' "$tao_tail" | grep -qa '  File ".*", line ' || exit 0
  printf '%s\n' "$tao_tail" | while IFS='' read -r tao_line; do
    case $tao_text in *"$tao_line"*) ;; *) printf '%s\n' "$tao_line" ;; esac
  done | tail -n 1 | grep -aE '^[A-Za-z_.]*(Error|Exception)(:|$)' | grep -av BrokenPipeError
) 2>/dev/null

# What was printed last may still be on its way through the mask.
tao_flush_copy() {
  for _ in 1 2 3 4 5 6 7 8 9 10; do
    tao_size=$(wc -c <"$tao_copy") && tao_nap 0.05 && [ "$(wc -c <"$tao_copy")" = "$tao_size" ] && break
  done
}

# One that the script has left running, such as a monitor, is about to be stopped by us.
tao_note_deaths() {
  for tao_file in "$tao_work"/hook/unended-*; do
    [ -e "/proc/${tao_file##*-}/cwd" ] || cat "$tao_file"
  done >>"$tao_work/crashed"
} 2>/dev/null

tao_judge_script() {
  if ! read -r tao_hidden tao_detail 2>/dev/null <"$tao_work/crashed"; then
    tao_hidden=1 tao_detail=$(tao_last_sign_of_crash "$@" | tail -n 1)
    [ -n "$tao_detail" ] || return 0
    tao_detail="the script went on, after $tao_detail"
  fi
  tao_code=$tao_hidden tao_note=HiddenCrash
  return 1
}

# Where the evidence does not decide.
tao_find_doubt() {
  read -r tao_detail <"$tao_work/passed-over" && return
  tao_detail=$(tail -c 65536 "$tao_copy" | tail -n 25 | LC_ALL=C sed -n '/  File ".*", line /,$p' |
    LC_ALL=C grep -aE '(Error|Exception)(:|$)' | tail -n 1)
  tao_detail=${tao_detail:+its output ends with a traceback: $tao_detail}
} 2>/dev/null
