# path_probe.sh RESULTS_FOLDER INPUT...: prints the number of each argument that the job could not use, and why.
# It makes no folder, so a job that is refused leaves nothing on the volume.

folder=$1 number=0
if [ -n "$folder" ]; then
  while [ ! -e "$folder" ]; do folder=$(dirname "$folder"); done
  trial=$folder/.tao-probe-$TAO_RUN_POD
  (true >"$trial") 2>/dev/null && rm -f "$trial" || echo "UNUSABLE 0 cannot be written by user $(id -u)"
fi
shift
for path; do
  number=$((number + 1))
  if [ ! -e "$path" ]; then
    echo "UNUSABLE $number does not exist"
  elif ! { if [ -d "$path" ]; then (cd "$path" && true <.); else head -c 1 "$path"; fi; } >/dev/null 2>&1; then
    echo "UNUSABLE $number cannot be read by user $(id -u)"
  fi
done
