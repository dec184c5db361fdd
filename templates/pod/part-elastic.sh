# For a job with min_nodes. It follows part-ranks.sh, whose waits it narrows to the first pod and the least number.

tao_has_quorum() {
  tao_resolves "$TAO_JOB_ID-0.$TAO_JOB_ID" || return
  tao_rank=1 tao_found=1
  while [ "$tao_found" -lt "${NNODES%:*}" ] && [ "$tao_rank" -lt "${NNODES#*:}" ]; do
    ! tao_resolves "$TAO_JOB_ID-$tao_rank.$TAO_JOB_ID" || tao_found=$((tao_found + 1))
    tao_rank=$((tao_rank + 1))
  done
  [ "$tao_found" -ge "${NNODES%:*}" ]
}

tao_await_ranks() {
  export PET_RDZV_CONF="is_host=$((NODE_RANK == 0)),$TAO_RUN_RDZV_CONF${PET_RDZV_CONF:+,$PET_RDZV_CONF}"
  tao_began=$(date +%s) tao_said=''
  until [ -n "$tao_stopped" ] || tao_has_quorum; do
    tao_wait_for_peer "$TAO_JOB_ID-0.$TAO_JOB_ID and ${NNODES%:*} pods in all" || return
  done
}

tao_leave_ranks() { :; }

# The Job goes on without a pod that exits 143, and ends with any other code. The first pod holds the rendezvous.
tao_end_launcher() {
  [ -n "$tao_cut_short" ] && [ -n "$tao_waited" ] || return 0
  if [ "$NODE_RANK" = 0 ]; then tao_code=1; else tao_code=143; fi
}
