#!/bin/sh
# Answers as nvidia-smi does for H100s that train. There are NPROC_PER_NODE of them, and none is real.
# The file that SIMULATED_GPUS names changes that, with lines of FIELD=VALUE, or INDEX:FIELD=VALUE for one GPU.
# Besides nvidia-smi's fields there are count, delay (in seconds), error (all that it then says), warning (what it
# adds before it exits 14) and lacks (a field).

state='index=
name=NVIDIA H100 80GB HBM3
utilization.gpu=100
utilization.memory=45
memory.used=52000
memory.total=81559
power.draw=630.00
enforced.power.limit=700.00
temperature.gpu=59
clocks.current.sm=1980
clocks.max.sm=1980
clocks_event_reasons.hw_slowdown=Not Active
clocks_event_reasons.hw_thermal_slowdown=Not Active
clocks_event_reasons.hw_power_brake_slowdown=Not Active
clocks_event_reasons.sw_thermal_slowdown=Not Active
mig.mode.current=Disabled
gpu_recovery_action=None
ecc.errors.uncorrected.volatile.total=0
remapped_rows.pending=No
remapped_rows.failure=No'
newline='
'
known=$state
[ ! -r "$SIMULATED_GPUS" ] || state=$state$newline$(cat "$SIMULATED_GPUS")

# Sets `value` by the last line for that key.
look_up() {
  value=${state##*"$newline$1="}
  [ "$value" != "$state" ] && value=${value%%"$newline"*}
}
has() { case $newline$state$newline in *"${newline}lacks=$1$newline"*) false ;; *"$newline$1="*) ;; *) false ;; esac }

! look_up delay || sleep "$value"
! look_up error || { echo "$value" && exit 15; }
IFS=$newline
case $1 in
--help-query-gpu) for line in $known; do ! has "${line%%=*}" || printf '"%s"\n\n' "${line%%=*}"; done ;;
--query-gpu=*)
  IFS=, gpu=0
  for field in ${1#*=}; do has "$field" || { echo "Field \"$field\" is not a valid field to query." && exit 2; }; done
  if look_up count; then count=$value; else count=${NPROC_PER_NODE:-1}; fi
  [ "$count" != 0 ] || { echo 'No devices were found' && exit 6; }
  while [ $gpu -lt "$count" ]; do
    row=''
    for field in ${1#*=}; do
      look_up "$gpu:$field" || look_up "$field" || value=$gpu
      row="$row, $value"
    done
    echo "${row#, }"
    gpu=$((gpu + 1))
  done
  ! look_up warning || { echo "WARNING: $value" && exit 14; }
  ;;
*) echo '| NVIDIA-SMI 590.48.01 (simulated)    Driver Version: 590.48.01    CUDA Version: 13.1 |' ;;
esac
