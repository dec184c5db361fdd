# Checks the node's driver, and the highest CUDA that it supports, where nvidia-smi can tell.

tao_older() {
  set -- "$1." "$2."
  while [ -n "$1" ] && [ -n "$2" ]; do
    [ "${1%%.*}" -eq "${2%%.*}" ] || { [ "${1%%.*}" -lt "${2%%.*}" ]; return; }
    set -- "${1#*.}" "${2#*.}"
  done
  return 1
}

tao_check_version() {
  tao_found=$(echo "$tao_smi" | sed -n "s/.*$1 Version: *\([0-9][0-9.]*\).*/\1/p" | head -n 1)
  [ -n "$tao_found" ] && tao_older "$tao_found" "$3" || return 0
  case " $TAO_RUN_REQUIRED " in
  *" $2 "*) tao_refuse OldDriver "$2 $tao_found on this node is older than the minimum $3" ;;
  *) echo "tao: warning: this node has $2 $tao_found, and $3 or newer is recommended" ;;
  esac
}

tao_check_host() {
  tao_has nvidia-smi || return 0
  { exec >"$tao_work/smi" 2>/dev/null 3>&- 4>&-; nvidia-smi; true >"$tao_work/smi.done"; } &
  tao_await_helper $! "$tao_work/smi.done"
  tao_smi=$(cat "$tao_work/smi" 2>/dev/null)
  tao_check_version Driver driver "$TAO_RUN_MIN_DRIVER" && tao_check_version CUDA CUDA "$TAO_RUN_MIN_CUDA"
}
