# Run in a job's pod through exec, after part-hooks.sh. Prints a line for each of the job's processes, and its Python stack:
#   process <pid> <state> <rank or -> <wait channel or -> <why it has no stack, or -> <name>
# A command line may hold a credential, so only the program's name is told.

PATH=$PATH:/usr/local/bin:/usr/bin:/bin
tao_work=/tao/work
stacks=$tao_work/hook/stacks

size() { echo $(($(wc -c <"$stacks"))); }
nap() { sleep 0.05 2>/dev/null || sleep 1; }
variable() { tr '\0' '\n' <"$1/environ" | sed -n "s/^$2=//p" | head -n 1; }

# Sets `why` or `stack`. A stack ends when the file stops growing.
ask() {
  before=$(size) && now=$before && kill -URG "${1#/proc/}" || return
  for _ in 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20; do
    nap
    last=$now now=$(size)
    [ "$now" = "$before" ] || [ "$now" != "$last" ] || break
  done
  stack=$(tail -c "+$((before + 1))" "$stacks" | grep -a '^  File ')
  [ -n "$stack" ] || why=silent
}

# The wrapper takes samples of its own, for a second at a time.
tries=0
until [ ! -e "$stacks" ] || mkdir "${stacks%/*}/asking" 2>/dev/null || [ $((tries += 1)) -gt 60 ]; do nap; done
trap 'rmdir "${stacks%/*}/asking" 2>/dev/null' EXIT

for process in /proc/[0-9]*; do
  read -r line <"$process/stat" || continue
  name=${line#*(} && name=${name%)*}
  # shellcheck disable=SC2086 # These are the fields after the name.
  set -- ${line##*) }
  # Only the job's command and what it starts have this variable.
  [ "$1" != Z ] && [ -n "$(variable "$process" TAO_RUN_PARENT)" ] || continue
  rank=$(variable "$process" RANK)
  rank=${rank:-$(variable "$process" OMPI_COMM_WORLD_RANK)}
  rank=${rank:-$(variable "$process" PMI_RANK)}
  channel=$(cat "$process/wchan") stack='' why=-
  if tao_answers_with_stacks "${process#/proc/}"; then
    case $1 in [Tt]) why=stopped ;; *) ask "$process" ;; esac
  elif case $(readlink "$process/exe") in */python*) true ;; *) false ;; esac then
    why=unhooked
  else
    why=native
  fi
  case $rank in '' | *[!0-9]*) rank=- ;; esac
  echo "process ${process#/proc/} $1 $rank ${channel:--} $why $name"
  [ -z "$stack" ] || printf '%s\n' "$stack"
done 2>/dev/null
