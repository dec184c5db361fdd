# remove.sh RESULTS ID...: deletes the results that the attempts with these ids share, in a bucket or on a volume.

refuse() { printf 'tao: %s\n' "$1" && exit 1; }

# Every job leaves tao-logs/ID among its results, by whatever link or mount it came there, and also once its record is gone.
refuse_others() {
  other=$(while read -r folder; do
    case $own in *" ${folder##*/} "*) ;; *) printf '%s\n' "$folder" ;; esac
  done | head -n 1)
  [ -z "$other" ] || refuse "$results also holds the results of job ${other##*/}, in ${other%/tao-logs/*}"
}

results=$1
shift
own=" $* "
case $results in
/?*) ;;
*://*/?*)
  logs=$(sh /tao/config/rclone.sh lsf -R --files-only --include '**tao-logs/**' "$results/") || [ $? = 3 ] || exit 1
  printf '%s\n' "$logs" | sed -n 's|^|/|; s|\(/tao-logs/[^/]*\)/.*|\1|p' | uniq | while read -r folder; do
    printf '%s\n' "$results$folder"
  done | refuse_others || exit 1
  exec sh /tao/config/rclone.sh delete "$results/"
  ;;
*) exit 2 ;;
esac

path=$results
while [ -n "$path" ]; do
  [ ! -L "$path" ] || refuse "$path is a link, and what it leads to may be shared"
  path=${path%/*}
done
[ -e "$results" ] || exit 0
find "$results" -path '*/tao-logs/*' -prune -type d | refuse_others || exit 1
exec rm -rf "$results"
