# The one rule for which checkpoint is whole and furthest, for resuming, restoring, uploading and handing on.
# Paths start at the results folder, which is the working directory. checkpoints.awk judges what names and times tell.

tao_saves=tao-checkpoints/$TAO_RUN_TRAINING

tao_has_checkpoint_suffix() {
  case ${1##*.} in pth | pt | ckpt | tlt | safetensors | distcp | bin | hdf5 | h5 | keras | nemo | onnx | engine) return 0 ;; esac
  return 1
}

tao_is_text() { ! head -c 1024 <"$1" | od -An -v -tx1 | grep -q ' 00'; }

# tao_number_at FILE OFFSET: eight bytes, the lowest first.
tao_number_at() {
  # shellcheck disable=SC2046 # A list of bytes.
  set -- $(od -An -v -tx1 -j "$2" -N 8 <"$1")
  echo $((0x0$8$7$6$5$4$3$2$1))
}

# Nothing for a format that does not show where it ends.
tao_format_of() {
  case $(head -c 13 <"$1" | od -An -v -tx1 | tr -d ' \n'):$1 in
  504b0304*) echo zip ;;
  ????????000000007b*) echo safetensors ;;
  894844460d0a1a0a00*) echo hdf5 40 ;;
  894844460d0a1a0a01*) echo hdf5 44 ;;
  894844460d0a1a0a*) echo hdf5 28 ;;
  80??8a0a* | 80??95????????????????8a0a*) ;; # PyTorch's old format has raw data after its pickles.
  800[2-5]*.pkl | 800[2-5]*.pickle) echo pickle ;;
  7b*.json) echo json ;;
  esac
}

tao_safetensors_size() {
  tao_header=$((8 + $(tao_number_at "$1" 0)))
  tao_data=$(head -c "$tao_header" <"$1" | tail -c +9 | tr -d ' \n' | tr ']' '\n' |
    sed -n 's/.*"data_offsets":\[[0-9]*,\([0-9][0-9]*\)$/\1/p' | sort -n | tail -n 1)
  echo $((tao_header + ${tao_data:-0}))
}

# Empty, or without the end that its format has.
tao_is_torn() {
  [ -s "$1" ] || return 0
  set -- "$1" "$(tao_format_of "$1")"
  case $2 in
  zip) ! tail -c 1024 -- "$1" | od -An -v -tx1 | tr -d '\n' | grep -qE ' 50 4b 05 06( ..){18}' ;;
  safetensors) [ "$(stat -L -c %s -- "$1")" -lt "$(tao_safetensors_size "$1")" ] ;;
  hdf5*) [ "$(stat -L -c %s -- "$1")" != "$(tao_number_at "$1" "${2#* }")" ] || [ "$(stat -L -c %s -- "$1")" -lt 200 ] ;;
  pickle) [ "$(tail -c 1 -- "$1" | od -An -tx1)" != ' 2e' ] ;;
  json) ! grep -a '[^[:space:]]' <"$1" | tail -n 1 | grep -qa '^\([^[:space:]].*\)\{0,1\}}[[:space:]]*$' ;;
  *) false ;;
  esac
}

# DeepSpeed and Megatron name their last finished save in a file beside it.
tao_is_beyond_tracker() {
  case ${1##*/} in
  iter_[0-9]*) tao_last=$(cat "${1%/*}/latest_checkpointed_iteration.txt") || tao_last=none ;;
  *) set -- "$1" "$1"/*_model_states.pt && [ -e "$2" ] && tao_last=$(cat "${1%/*}/latest") || return ;;
  esac
  if [ "$tao_last" = none ]; then
    set -- "$1" "$1"/mp_rank_* "$1"/common.pt && { [ -e "$2" ] || [ -e "$3" ]; }
  else
    printf '%s\n' "$tao_last" "${1##*/}" | tr -cd '0-9\n' | awk 'NR == 1 { n = $0 } END { exit !(n != "" && $0 + 0 > n + 0) }'
  fi
}

# Prints what the content and the neighbours of $1 show to be wrong with it.
tao_flaw_of() {
  set -- "./$1"
  tao_stem=${1%.ckpt} && tao_stem=${tao_stem%.nemo}
  if [ ! -e "$1" ]; then
    echo 'it is gone'
  elif [ -e "${tao_stem%-EMA}-unfinished" ] || [ -e "$1/checkpoint-is-incomplete.txt" ]; then
    echo 'it is marked as unfinished'
  elif [ ! -d "$1" ]; then
    ! tao_is_torn "$1" || echo 'it was cut short'
  elif tao_is_beyond_tracker "$1"; then
    echo 'its save was never recorded as finished'
  else
    find -L "$1" -type f | grep -aE '(\.(pth?|ckpt|bin|safetensors|pkl|h5|hdf5|keras|npz)|/(trainer_state|metadata)\.json)$' |
      while IFS='' read -r tao_file; do
        ! tao_is_torn "$tao_file" || { printf '%s was cut short\n' "${tao_file#"$1"/}" && break; }
      done
  fi
} 2>/dev/null

# tao_list_below pattern|index: TIME|SIZE|PATH of the files that may belong to a checkpoint. A folder has no size.
tao_list_below() (
  export TZ=UTC0
  IFS='' tao_links=-L
  if [ "$1" = pattern ]; then
    [ -z "$TAO_RUN_CHECKPOINTS_DEEP" ] || tao_links=-H
    # shellcheck disable=SC2086 # The variable is a pattern.
    set -- ./$TAO_RUN_CHECKPOINTS_IN
  else
    set --
    while IFS=' ' read -r _ _ _ tao_path; do [ ! -e "$tao_path" ] || set -- "$@" "./$tao_path"; done <"$tao_saves/index"
  fi
  [ $# != 0 ] || exit 0
  for tao_path; do [ ! -d "$tao_path" ] || printf '||%s\n' "$tao_path"; done
  find "$tao_links" "$@" '(' -type f -o -type l ')' -exec stat -L -c '%y|%s|%n' {} +
) 2>/dev/null

# tao_rank_listed pattern|index [KEY]: from such a list, STAMP|SERIES|FLAW|PATH of each checkpoint, the furthest first.
# A stamp changes when the checkpoint is written anew. SERIES is empty for one whose name has no count.
tao_rank_listed() (
  export LC_ALL=C
  awk -v source="$1" -v key="${2-}" -v saves="$tao_saves" -f /tao/config/checkpoints.awk | sort -r |
    # One that is less far is never newer than those after it, whatever has touched it since.
    awk -F'|' -v OFS='|' '{ if ($1 $2 == series && $4 > time) $4 = time; series = $1 $2; time = $4; $1 = $1 OFS $4 OFS $3; print }' |
    sort -r | cut -d'|' -f7-
)

# tao_first_whole ON_FLAW [BUT]: from such a ranking, STAMP|PATH of the one to use. ON_FLAW PATH WHY hears of the others.
tao_first_whole() {
  while IFS='|' read -r tao_stamp _ tao_why tao_path; do
    if printf '%s\n' "$TAO_RUN_DIVERGED" | grep -qxF -- "$tao_stamp|$tao_path"; then
      tao_why='it is not known to be from before the training diverged'
    elif printf '%s\n' "$TAO_RUN_REFUSED" "${2-}" | grep -qxF -- "$tao_stamp|$tao_path"; then
      tao_why=$tao_failed_to_load
    fi
    [ -n "$tao_why" ] || tao_why=$(tao_flaw_of "$tao_path")
    [ -n "$tao_why" ] || { printf '%s|%s\n' "$tao_stamp" "$tao_path" && return; }
    "$1" "$tao_path" "$tao_why" </dev/null >&2
  done
}
tao_failed_to_load='an attempt that resumed from it failed before its first step'

tao_ranking() { tao_list_below "$1" | tao_rank_listed "$@"; }

# tao_choose ON_FLAW pattern|index [KEY]: the checkpoint to resume from. If the attempt then fails at once, the next may
# pass over it, provided that there is an older one, or else that this job wrote it in a format that could hide a cut.
tao_choose() (
  tao_ranked=$(tao_ranking "$2" "${3-}")
  tao_chosen=$(printf '%s\n' "$tao_ranked" | grep -a . | tao_first_whole "$1")
  [ -n "$tao_chosen" ] || exit 0
  tao_path=${tao_chosen#*|}
  tao_spare=$(printf '%s\n' "$tao_ranked" | tao_first_whole : "$tao_chosen")
  [ ! -e /tao/work/older-in-bucket ] || tao_spare=1
  case $2:$TAO_RUN_RETRY:$TAO_RUN_REFUSED$(tao_format_of "$tao_path" 2>/dev/null) in pattern:Attempt*:) tao_spare=1 ;; esac
  printf 'resumed=%s\nspare=%s\n' "$tao_chosen" "${tao_spare:+1}" >/tao/work/resumed
  printf '%s\n' "$tao_path"
)
