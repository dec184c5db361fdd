# remove.sh RESULTS: deletes one job's results, on S3 or on a volume.

case $1 in
s3://*/?*) exec sh /tao/config/rclone.sh delete ":s3:${1#s3://}/" ;;
/?*)
  [ ! -L "$1" ] || { printf 'tao: %s is a link, and what it leads to may be shared\n' "$1" && exit 1; }
  exec rm -rf "$1"
  ;;
*) exit 2 ;;
esac
