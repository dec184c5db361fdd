# fetch.sh [OPTION]... stage|fetch RESULTS [ACTION NEED SHAPE ADDRESS BASE OTHER NAME PATH]...
# Looks for every input before it downloads any, so that one run names all that are missing. RESULTS may be empty.
# ACTION is verify, fetch (to scratch space), keep (on a volume) or fill (keep, where PATH is the volume's root).
# --reader=ID names the job, and --ended=IDS those that hold no copy any longer.
# --seen=STATES has FINGERPRINT:NEWEST, or a dash, for each input: what the job has seen of it before.

reader=job ended='' answered='' seen_states=''
while :; do
  case $1 in
  --reader=*) reader=${1#*=} ;;
  --ended=*) ended=${1#*=} answered=1 ;;
  --seen=*) seen_states=${1#*=} ;;
  *) break ;;
  esac
  shift
done
mode=$1 results=$2 && shift 2
scratch=/tao/work/fetch status=0 held='' absent=''
errors=$scratch/errors listing=$scratch/listing entries=$scratch/entries objects=$scratch/objects reports=$scratch/reports
# The job's container may run as another user than this one.
if [ "$mode" = fetch ]; then umask 0; else umask 002; fi
mkdir -p "$scratch" && : >"$reports" || exit
. /tao/config/fingerprint.sh
. /tao/config/sources.sh
. /tao/config/copies.sh
. /tao/config/edits.sh

# 65 and 66 tell the diagnosis that another attempt cannot help.
fault() {
  printf 'tao: %s: %s\n' "$1" "$2"
  case $1 in FetchFailed) status=69 ;; DataChanged) status=66 ;; *) status=65 ;; esac
  return 1
}

each_input() {
  step=$1 number=-1 states_left="$seen_states " && shift
  while [ $# -gt 0 ]; do
    action=$1 need=$2 shape=$3 address=$4 base=$5 other=$6 name=$7 path=$8 && shift 8
    number=$((number + 1)) first_seen=${states_left%% *} states_left=${states_left#* } fingerprint=''
    seen_until=${first_seen#*:} first_seen=${first_seen%:*} && first_seen=${first_seen#-}
    state=${path%/*}/.tao-${path##*/}
    [ "$action" != fill ] || state=$path/.tao-root
    "$step" || [ "$step" = verify ] || return
  done
}

find_input() {
  may_exist=''
  look "$@"
  case $?:$need$may_exist in
  0:*) ;;
  1:optional) printf 'tao: Absent: %s\n' "$address" >>"$reports" && absent="$absent $number " && return 1 ;;
  1:*) fault MissingInput "$address $why" ;;
  *) fault FetchFailed "$address $why" ;;
  esac
}

is_absent() { case $absent in *" $number "*) ;; *) false ;; esac }

is_as_first_seen() {
  [ -z "$first_seen" ] || has_files_of "$first_seen" "$seen_until" ||
    fault DataChanged "$address has changed since the job first saw it"
}

verify() {
  [ "$action" = verify ] || { is_kept || find_input briefly; return; }
  find_input && is_as_first_seen || return
  [ -z "$commit" ] || printf 'tao: Commit: %s %s\n' "$commit" "$address" >>"$reports"
  report_data "$number" >>"$reports"
}

# bring FOLDER: the input, or of a folder the files in $scratch/new, ready for use as FOLDER/data.
bring() {
  if [ "$shape" = folder ]; then
    printf 'tao: fetching %s: %s of its %s files\n' "$address" "$(grep -ac '' "$scratch/new")" "$files"
  else
    printf 'tao: fetching %s\n' "$address"
  fi
  why='could not be fetched; the lines above say why' problem=FetchFailed
  download "$1" && [ -e "$1/data" ] || return
  is_unchanged || { [ $? != 1 ] || problem=DataChanged why='changed while it was being fetched'; return 1; }
  why='could not be unpacked; the lines above say why'
  [ "$shape" != archive ] || unpack "$1" || { [ $? = 2 ] || problem=BadArchive; return 1; }
}

place() {
  case $action in
  keep | fill) is_absent || keep ;;
  fetch)
    if find_input && is_as_first_seen; then
      names "$entries" >"$scratch/new"
      rm -rf "$scratch/draft" "$path" && mkdir -p "$scratch/draft" "${path%/*}"
      { bring "$scratch/draft" && mv "$scratch/draft/data" "$path"; } || fault "$problem" "$address $why"
      rm -rf "$scratch/draft"
    fi
    return "$status"
    ;;
  esac
}

# shellcheck disable=SC2086 # $brief is a list of options.
verify_results() {
  probe=$results/tao-logs/.probe-$TAO_RUN_POD
  if echo probe >"$scratch/probe" && rclone copyto $brief --no-check-dest "$scratch/probe" "$probe" 2>"$errors"; then
    rclone deletefile $brief "$probe" 2>/dev/null || true
  elif grep -q 'StatusCode: [34]\|googleapi: [^0-9]*40[0-4]\|RESPONSE 40[0-4]\|directory not found' "$errors"; then
    fault ResultsNotWritable "$results cannot be written: $(last_error)"
  else
    fault FetchFailed "$results cannot be reached: $(last_error)"
  fi
}

# A pod of an earlier attempt that still runs would go on adding and deleting checkpoints after they were fetched.
stop_older_pods() {
  [ -n "$TAO_RUN_UNENDED" ] || return 0
  . /tao/config/owner.sh
  tao_is_replaced || { tao_write_stored_owner && sleep "$tao_bucket_patience" && true >/tao/work/awaited; }
}

restore_results() {
  mkdir -p /tao/work/results /tao/work/bin || exit
  stop_older_pods
  if [ -n "$TAO_RUN_RETRY" ]; then sh /tao/config/restore.sh "$results"; else rclone copy --exclude '/tao-logs/**' "$results/" /tao/work/results; fi ||
    fault FetchFailed "the earlier results in $results could not be fetched" || return
  cp "$(which rclone)" /tao/work/bin/rclone || exit
  [ ! -f /etc/ssl/certs/ca-certificates.crt ] || cp /etc/ssl/certs/ca-certificates.crt /tao/work/bin/ca.crt
  [ -z "$(ls /tao/work/results)" ] || printf 'tao: restored the earlier results in %s\n' "$results"
}

[ "$mode" = fetch ] || each_input verify "$@"
[ -z "$results" ] || verify_results
[ "$status" = 0 ] && each_input place "$@" || exit "$status"
cat "$reports" # Last, since only the end of the log is read.
[ "$mode" = stage ] || [ -z "$results" ] || restore_results || exit
exit "$status"
