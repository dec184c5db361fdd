# Checks the GPUs before the command and after a crash, and sends samples of them meanwhile. `training/gpus/samples.py`
# reads those. nvidia-smi can hang beyond any signal, so only helpers call it, and the wrapper never waits for their end.

tao_gpus=$tao_work/gpus

# One unknown field would fail the whole query. Sets the query, and the variables that its columns are read into.
tao_choose_fields() {
  tao_help=$(nvidia-smi --help-query-gpu) tao_query=index tao_columns=tao_index tao_why=clocks_event_reasons
  case $tao_help in *\"$tao_why.*) ;; *) tao_why=clocks_throttle_reasons ;; esac
  case $tao_help in *'"index"'*) ;; *) tao_help='"utilization.gpu" "memory.used" "memory.total" "power.draw"' ;; esac
  for tao_field in utilization.gpu=use utilization.memory=traffic memory.used=used memory.total=total power.draw=power \
    enforced.power.limit=most_power temperature.gpu=heat clocks.current.sm=clock clocks.max.sm=most_clock \
    $tao_why.hw_thermal_slowdown=hot $tao_why.sw_thermal_slowdown=warm $tao_why.hw_power_brake_slowdown=braked \
    $tao_why.hw_slowdown=slowed mig.mode.current=mig gpu_recovery_action=recovery remapped_rows.pending=remapping \
    ecc.errors.uncorrected.volatile.total=errors remapped_rows.failure=unmapped name=product; do
    case $tao_help in
    *\""${tao_field%=*}"\"*) tao_query=$tao_query,${tao_field%=*} tao_columns="$tao_columns tao_${tao_field#*=}" ;;
    esac
  done
}

# Into the file $1. A call that cannot be killed is waited for, so that no second one joins it.
tao_query_gpus() {
  nvidia-smi "--query-gpu=$tao_query" --format=csv,noheader,nounits >"$1" 2>&1 &
  tao_call=$! tao_polls=0
  while kill -0 $tao_call && [ $((tao_polls += 1)) -le 65 ]; do
    if [ $tao_polls -le 5 ]; then tao_nap 0.1; else sleep 1; fi
  done
  [ $tao_polls -le 65 ] || kill -KILL $tao_call
  wait $tao_call
}

# Adds a whole number to the sample, or nothing for what is not known.
tao_add_number() {
  tao_number=${1# } && tao_number=${tao_number%%.*}
  case $tao_number in *[!0-9]* | 0?*) tao_number='' ;; esac
  tao_rows=$tao_rows$tao_number,
}

# With dashes for spaces, as in the node's label. A part of a card does not have the card's price, and gets no name.
tao_add_product() {
  case $tao_product in '' | *[!A-Za-z0-9._\ -]*) return ;; esac
  tao_rows=$tao_rows,name=
  for tao_word in $tao_product; do tao_rows=$tao_rows$tao_word-; done
}

# A wait in NCCL is a kernel too, but it draws little power and moves no memory. `Reading.spins` has the same rule.
tao_is_at_work() {
  [ "${1:-0}" -gt 0 ] || return
  [ "$1" -ge 90 ] || return 0
  [ -n "$3" ] && [ -n "$4" ] && [ $((100 * $3)) -ge $(($4 * (${2:-1} ? 30 : 50))) ]
}

tao_read_gpu() {
  tao_rows="$tao_rows "
  for tao_value in "$tao_index" "$tao_use" "$tao_traffic" "$tao_used" "$tao_total" "$tao_power" "$tao_most_power" \
    "$tao_heat" "$tao_clock" "$tao_most_clock"; do tao_add_number "$tao_value"; done
  # shellcheck disable=SC2194 # It finds the first reason that is active.
  case ' Active' in
  "$tao_hot" | "$tao_warm") tao_rows=${tao_rows}heat ;;
  "$tao_braked") tao_rows=${tao_rows}power ;;
  "$tao_slowed") tao_rows=${tao_rows}hardware ;;
  esac
  [ "$tao_mig" != ' Enabled' ] || tao_rows=$tao_rows,mig tao_is_split=1
  [ "$tao_seen$tao_is_split" != 1 ] || tao_add_product
  IFS=, read -r _ tao_use tao_traffic _ _ tao_power tao_most_power _ <<EOF
${tao_rows##* }
EOF
  ! tao_is_at_work "$tao_use" "$tao_traffic" "$tao_power" "$tao_most_power" || tao_works=1
  [ -z "$tao_use" ] || tao_use_sum=$((tao_use_sum + tao_use)) tao_measured=$((tao_measured + 1))
  case ${tao_errors# } in '' | 0 | *[!0-9]*) ;; *) tao_fault="GPU $tao_index has$tao_errors uncorrected memory errors." ;; esac
  [ "$tao_remapping" != ' Yes' ] || tao_fault="GPU $tao_index needs a reset to retire faulty memory."
  [ "$tao_unmapped" != ' Yes' ] || tao_fault="GPU $tao_index has faulty memory that it could not retire."
  case $tao_recovery in
  ' ['*) ;;
  *Reset* | *Reboot* | *Drain*) tao_fault="The driver asks for this recovery of GPU $tao_index:$tao_recovery." ;;
  esac
}

# Sets the rows and the fault. Fails if nothing is known, as where the pod sees GPUs that are not its own.
tao_read_gpus() {
  tao_query_gpus "$1"
  tao_answer=$? tao_rows='' tao_fault='' tao_lost='' tao_seen=0 tao_is_split='' tao_works='' tao_use_sum=0 tao_measured=0
  while IFS='' read -r tao_line; do
    case $tao_line in
    *'GPU is lost'* | *'GPU requires reset'* | *'Unable to determine the device handle'* | 'No devices were found'*)
      tao_lost=${tao_line#*\[GPU} && [ "$tao_lost" = "$tao_line" ] || tao_lost="GPU ${tao_line%%,*}${tao_lost%%]*}"
      ;;
    [0-9]*,*)
      tao_index='' tao_use='' tao_traffic='' tao_used='' tao_total='' tao_power='' tao_most_power='' tao_heat='' tao_clock=''
      tao_most_clock='' tao_hot='' tao_warm='' tao_braked='' tao_slowed='' tao_mig='' tao_recovery='' tao_errors=''
      tao_remapping='' tao_unmapped='' tao_product='' tao_seen=$((tao_seen + 1))
      [ $tao_seen -le "$TAO_RUN_GPUS" ] || return
      # shellcheck disable=SC2086,SC2229 # A list of names.
      IFS=, read -r $tao_columns <<EOF
$tao_line
EOF
      tao_read_gpu
      ;;
    esac
  done <"$1"
  # It can answer in full and still exit with an error, as for a corrupted infoROM.
  [ $tao_answer = 0 ] || [ $tao_seen = "$TAO_RUN_GPUS" ] || [ -n "$tao_lost" ] || return
  # Shares of one GPU count as several, but have one device.
  set -- /dev/nvidia[0-9]*
  if [ -e "$1" ] && [ $# -lt "$TAO_RUN_GPUS" ]; then tao_due=$#; else tao_due=$TAO_RUN_GPUS; fi
  if [ $tao_seen -lt "$tao_due" ] && [ -n "$tao_lost" ]; then
    tao_fault="nvidia-smi says: ${tao_lost%.}."
  elif [ $tao_seen -lt "$tao_due" ] && [ $tao_seen != 0 ] && [ -z "$tao_is_split" ] && [ -n "$TAO_RUN_WHOLE_GPUS" ]; then
    tao_fault="nvidia-smi finds $tao_seen of the pod's $tao_due GPUs."
  fi
  printf '%s\n' "$tao_fault" >"$tao_gpus/fault"
}

# Sets tao_gpu_fault by the latest answer.
tao_probe_gpus() {
  tao_has nvidia-smi && mkdir -p "$tao_gpus" 2>/dev/null || return 0
  { exec >/dev/null 2>&1 3>&- 4>&-; tao_choose_fields; tao_read_gpus "$tao_gpus/$1"; true >"$tao_gpus/$1.done"; } &
  tao_await_helper $! "$tao_gpus/$1.done"
  read -r tao_gpu_fault 2>/dev/null <"$tao_gpus/fault" || true
}

tao_check_gpus() {
  tao_probe_gpus before
  [ -z "$tao_gpu_fault" ] || tao_refuse GpuFault "$tao_gpu_fault"
}

# The microseconds of CPU, the periods and the throttled ones, and the bytes of memory, on either kind of cgroup.
tao_read_cgroup() {
  tao_cpu='' tao_periods='' tao_throttled='' tao_memory=''
  for tao_file in cpu.stat cpu/cpu.stat memory.stat memory/memory.stat; do
    [ ! -r "/sys/fs/cgroup/$tao_file" ] || while read -r tao_key tao_value; do
      case $tao_key in
      usage_usec) tao_cpu=$tao_value ;;
      nr_periods) tao_periods=$tao_value ;;
      nr_throttled) tao_throttled=$tao_value ;;
      anon | shmem | total_rss | total_shmem) [ "$tao_file$tao_key" = memory/memory.statshmem ] || tao_memory=$((${tao_memory:-0} + tao_value)) ;;
      esac
    done <"/sys/fs/cgroup/$tao_file"
  done
  [ -n "$tao_cpu" ] || ! read -r tao_value </sys/fs/cgroup/cpuacct/cpuacct.usage || tao_cpu=$((tao_value / 1000))
}

# Sets what process $1 is doing, and at which line of the job's own code. Fails for one that does not train.
tao_ask_trainer() {
  tao_answers_with_stacks "$1" && true >"$tao_work/hook/stacks" && kill -URG "$1" && tao_nap 0.1 || return
  tao_stack=$(grep -a '^  File ' "$tao_work/hook/stacks")
  case $tao_stack in
  '' | *_worker_loop* | */distributed/launcher/* | *resource_tracker.py* | *core/entrypoint.py* | */accelerate/commands/* | \
    */deepspeed/launcher/* | */compile_worker/* | *'/tao/config/mpi.py'*) return 1 ;;
  */torch/_inductor/* | */torch/_dynamo/convert_frame* | */triton/compiler/* | */jax/_src/compiler*) tao_doing=compiling ;;
  *' in save'* | *' in _save'* | *' in _atomic_save'*) tao_doing=saving ;;
  */torch/utils/data/* | */tensorflow/python/data/* | */nvidia/dali/* | */webdataset/*) tao_doing=loading ;;
  *) tao_doing=other ;;
  esac
  tao_where=$({ printf '%s\n' "$tao_stack" | grep -av '/lib/python\|-packages/\|"/tao/config/\|"<' || printf '%s\n' "$tao_stack"; } |
    sed -n '1s/^  File "\(.*\)", line \([0-9]*\)/\1:\2/p' | tail -c 200)
}

tao_find_doing() {
  tao_doing=''
  mkdir "$tao_work/hook/asking" || return
  for tao_pid in $tao_trainer /proc/[0-9]*; do
    tao_ask_trainer "${tao_pid#/proc/}" && tao_trainer=$tao_pid && break
  done
  rmdir "$tao_work/hook/asking"
}

# A stack takes a signal. So it is asked for only where the GPUs have waited for minutes, and then once a wait or a minute.
tao_explain_wait() {
  tao_where=''
  if [ "$tao_use_sum" -ge $((70 * tao_measured)) ]; then
    tao_waits=$((tao_waits > 0 ? tao_waits - 1 : 0)) tao_doing='' tao_asked=0
  elif [ $((tao_waits = tao_waits < 300 ? tao_waits + 9 : tao_waits)) -gt 100 ]; then
    [ $((tao_asked % 6)) != 0 ] || tao_find_doing
    tao_asked=$((tao_asked + 1))
  fi
}

tao_sample_gpus() {
  tao_choose_fields
  tao_waits=0 tao_asked=0 tao_doing='' tao_trainer=''
  until [ -e "$tao_gpus/over" ]; do
    if tao_read_gpus "$tao_gpus/sample" && [ ! -e "$tao_gpus/over" ]; then
      [ -z "$tao_works" ] || true >"$tao_work/gpus-worked"
      tao_read_cgroup
      tao_explain_wait
      tao_send "gpus $tao_cpu,$tao_periods,$tao_throttled,$tao_memory|${tao_rows# }|$tao_doing|$tao_fault|$tao_where"
    fi
    sleep "$TAO_RUN_GPU_TICK"
  done
}

tao_start_gpus() {
  [ -d "$tao_gpus" ] || return 0
  { exec >/dev/null 2>&1 4>&-; tao_sample_gpus; } &
  tao_helpers="$tao_helpers $!"
}

tao_stop_gpus() {
  [ -d "$tao_gpus" ] && [ -e "$tao_work/began" ] || return 0
  true 2>/dev/null >"$tao_gpus/over"
  [ "$tao_code" = 0 ] || [ -n "$tao_cut_short" ] || tao_probe_gpus after
}
