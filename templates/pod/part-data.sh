# Each line of TAO_RUN_HOLDS is a file by which the job holds the state of an input on a volume. See copies.sh.

tao_each_hold() {
  printf '%s\n' "$TAO_RUN_HOLDS" | while IFS='' read -r tao_hold; do "$@" "$tao_hold" || exit; done
}

tao_hold_data() {
  tao_each_hold test -e ||
    tao_refuse DataChanged 'an input on a volume was deleted or replaced after the job had first seen it' || return
  # A job of another store cannot ask whether this one has ended, and goes by the file's age.
  { exec >/dev/null 2>&1 3>&- 4>&-; while tao_each_hold touch -c; sleep 3600; do :; done; } &
  tao_helpers="$tao_helpers $!"
}
