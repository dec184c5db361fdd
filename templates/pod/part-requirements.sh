# Installs the job's `requirements` in the pod's scratch space, which any user can write, with the image's own pip.
# The first pod chooses the versions and keeps them in the results, where all other pods and attempts find them.

tao_pins=$TAO_RESULTS_ROOT/$TAO_RUN_PINS tao_packages=$tao_work/packages
tao_stored_pins=$TAO_RUN_UPLOAD_TO/$TAO_RUN_PINS

tao_refuse_requirements() { tao_detail=$2 && tao_refuse "$1" "$2"; }

tao_pip() {
  # In the background, so that a stop is heard.
  (tao_forked; PATH=$tao_user_path; exec "$tao_pips_python" "$tao_config/requirements.py" "$@") 3>&- 4>&- 5<&- &
  tao_await_fork
  tao_await_end $!
  set -- "$tao_waited" "$(cat "$tao_work/pip-error" 2>/dev/null || echo "$tao_pips_python exited $tao_waited")"
  tao_waited=''
  case $1:$tao_stopped in
  0:) ;;
  *:?*) return 1 ;;
  69:) tao_refuse_requirements IndexUnreachable "$2" ;;
  72:) tao_refuse_requirements NoPip "$2" ;;
  *) tao_refuse_requirements BadRequirements "$2" ;;
  esac
}

tao_move_pins() { sh "$tao_config/rclone.sh" copyto --retries 1 --low-level-retries 3 "$@" 2>"$tao_work/pins-error"; }

tao_choose_pins() {
  tao_pip choose "$tao_pins" || return
  [ -z "$TAO_RUN_UPLOAD_TO" ] || tao_move_pins "$tao_pins" "$tao_stored_pins" ||
    tao_refuse_requirements IndexUnreachable "the chosen versions could not be uploaded to $TAO_RUN_UPLOAD_TO: $(
      sh "$tao_config/rclone.sh" last-error "$tao_work/pins-error"
    )"
}

tao_await_pins() {
  echo "tao: pip: waiting for rank 0 to choose the versions"
  set -- $(($(date +%s) + 3600))
  until [ -f "$tao_pins" ]; do
    [ -z "$tao_stopped" ] || return
    [ "$(date +%s)" -lt "$1" ] || tao_refuse_requirements NoPins "$tao_pins did not appear within an hour" || return
    sleep 1
    [ -z "$TAO_RUN_UPLOAD_TO" ] || tao_move_pins "$tao_stored_pins" "$tao_pins"
  done
}

tao_add_packages() {
  tao_pips_python=$(PATH=$tao_user_path; command -v "${TAO_RUN_PYTHON:-python3}" || command -v python3 || command -v python) ||
    tao_refuse_requirements NoPip "there is no python3 on the PATH" || return
  if [ ! -f "$tao_pins" ]; then
    [ -z "$TAO_RUN_IN_COPY" ] || tao_pins=$tao_work/pins.txt
    if [ "$NODE_RANK" = 0 ]; then tao_choose_pins; else tao_await_pins; fi || return
  fi
  [ -z "$TAO_RUN_ONLY_CHOOSE" ] || return 0
  tao_pip install "$tao_pins" || return
  export PYTHONPATH="$tao_packages${PYTHONPATH:+:$PYTHONPATH}"
  [ ! -d "$tao_work/user" ] || export PYTHONUSERBASE="$tao_work/user"
  tao_user_path=$tao_packages/bin:$tao_user_path
  echo "tao: the requirements are in place"
}

tao_install_requirements() {
  tao_name_user
  echo "tao: pip: installing the requirements"
  tao_add_packages && return
  # A shell in a copy of the pod is the place to find out why they fail.
  [ -n "$TAO_RUN_IN_COPY" ] && tao_note='' tao_detail=''
}
