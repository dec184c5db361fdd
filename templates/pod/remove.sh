# remove.sh RESULTS ID...: deletes the results of the job whose attempts have these ids, in a bucket or on a volume.

refuse() { printf 'tao: %s\n' "$1" && exit 1; }

results=$1
shift
case $results in
/?*) ;;
*://*/?*) exec sh /tao/config/rclone.sh delete "$results/" ;;
*) exit 2 ;;
esac

path=$results
while [ -n "$path" ]; do
  [ ! -L "$path" ] || refuse "$path is a link, and what it leads to may be shared"
  path=${path%/*}
done
[ -e "$results" ] || exit 0
# Every job leaves tao-logs/ID among its results, by whatever link or mount it came there.
others=$(find "$results" -path '*/tao-logs/*' -prune -type d | while read -r folder; do
  case " $* " in *" ${folder##*/} "*) ;; *) printf '%s\n' "$folder" ;; esac
done | head -n 1)
[ -z "$others" ] || refuse "$results also holds the results of job ${others##*/}, in ${others%/tao-logs/*}"
exec rm -rf "$results"
