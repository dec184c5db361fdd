# Tells TensorFlow or JAX the job's pods, with the variables of Kubeflow's operators. What the job sets comes first.

tao_set_up_tensorflow() {
  [ "$NNODES" -gt 1 ] || return 0
  tao_first='' tao_workers='' tao_rank=0 tao_task=worker tao_index=$NODE_RANK
  if [ "${TAO_TF_FIRST_TASK:-worker}" != worker ]; then
    tao_first="\"$TAO_TF_FIRST_TASK\":[\"$MASTER_ADDR:$MASTER_PORT\"]," tao_rank=1
    if [ "$NODE_RANK" = 0 ]; then tao_task=$TAO_TF_FIRST_TASK; else tao_index=$((NODE_RANK - 1)); fi
  fi
  while [ "$tao_rank" -lt "$NNODES" ]; do
    tao_workers="$tao_workers${tao_workers:+,}\"$TAO_JOB_ID-$tao_rank.$TAO_JOB_ID:$MASTER_PORT\""
    tao_rank=$((tao_rank + 1))
  done
  tao_default TF_CONFIG "$(printf '{"cluster":{%s"worker":[%s]},"task":{"type":"%s","index":%s},"environment":"cloud"}' \
    "$tao_first" "$tao_workers" "$tao_task" "$tao_index")"
}

tao_set_up_jax() {
  tao_default JAX_COORDINATOR_ADDRESS "$MASTER_ADDR:$MASTER_PORT"
  tao_default COORDINATOR_ADDRESS "$MASTER_ADDR"
  tao_default COORDINATOR_PORT "$MASTER_PORT"
  for tao_name in JAX_ ''; do
    tao_default "${tao_name}NUM_PROCESSES" "$NNODES"
    tao_default "${tao_name}PROCESS_ID" "$NODE_RANK"
  done
}

tao_set_up_launcher() { "tao_set_up_$TAO_RUN_FRAMEWORK"; }
