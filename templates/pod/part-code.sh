# Unpacks the job's code, and makes it the working directory. TAO_RUN_CODE is a path in the results, or else empty.

tao_code_archive() {
  if [ -n "$TAO_RUN_CODE" ]; then cat "$TAO_RESULTS_ROOT/$TAO_RUN_CODE"; else cat /tao/code/part-*; fi
}

# Other pods can write to the results.
tao_code_is_intact() {
  [ -n "$TAO_RUN_CODE" ] && tao_has sha256sum || return 0
  [ "$(tao_code_archive | sha256sum | cut -c 1-64)" = "$TAO_RUN_CODE_SHA256" ]
}

tao_untar() {
  if tao_has tar && tao_has gzip; then
    gzip -dc | tar -xof -
  else
    python3 -ISc 'import sys, tarfile; tarfile.open(fileobj=sys.stdin.buffer, mode="r|gz").extractall()'
  fi
}

tao_unpack_code() {
  tao_code_is_intact || tao_refuse BadCode "the job's code in $TAO_RESULTS_ROOT/$TAO_RUN_CODE is missing or was changed" || return
  { mkdir -p "$tao_work/code" && cd "$tao_work/code" && tao_code_archive | tao_untar; } ||
    tao_refuse BadCode "the job's code could not be unpacked, which takes tar and gzip, or python3"
}
