# Points Open MPI and MPICH at the job's pods, and at mpi.py in place of ssh. What the job sets itself comes first.

tao_mpi=$tao_work/mpi tao_slots=${TAO_MPI_SLOTS:-$NPROC_PER_NODE}

tao_write_hosts() {
  tao_rank=0
  while [ "$tao_rank" -lt "$NNODES" ]; do
    # Given its own full name, Open MPI takes this pod for another.
    if [ "$tao_rank" = 0 ]; then tao_host=$(hostname); else tao_host=$TAO_JOB_ID-$tao_rank.$TAO_JOB_ID; fi
    [ "$tao_rank" = 0 ] || echo "$tao_host" >>"$tao_mpi/peers"
    echo "$tao_host slots=$tao_slots" >>"$tao_mpi/open-mpi-hosts"
    echo "$tao_host:$tao_slots" >>"$tao_mpi/mpich-hosts"
    tao_rank=$((tao_rank + 1))
  done
}

tao_set_up_launcher() {
  mkdir -p "$tao_mpi" && true >"$tao_mpi/peers" && tao_write_hosts
  tao_default OMPI_ALLOW_RUN_AS_ROOT 1
  tao_default OMPI_ALLOW_RUN_AS_ROOT_CONFIRM 1
  tao_default HYDRA_HOST_FILE "$tao_mpi/mpich-hosts"
  tao_default PRTE_MCA_prte_default_hostfile "$tao_mpi/open-mpi-hosts"
  tao_default OMPI_MCA_orte_default_hostfile "$tao_mpi/open-mpi-hosts"
  # Pinned to one core, a rank would share that with its data loaders.
  tao_default PRTE_MCA_hwloc_default_binding_policy none
  tao_default OMPI_MCA_hwloc_base_binding_policy none
  [ "$NNODES" -gt 1 ] || return 0
  tao_python=$(command -v python3) || tao_refuse NoPython "launcher: mpi needs python3 in the image" || return
  # MPICH would send a variable to the other pods in the clear.
  (umask 077 && printf %s "$TAO_RUN_MPI_TOKEN" >"$tao_mpi/token") && unset TAO_RUN_MPI_TOKEN
  echo "$TAO_RUN_MPI_PORT" >"$tao_mpi/port"
  printf '#!/bin/sh\nexec "%s" -IS %s/mpi.py "$@"\n' "$tao_python" "$tao_config" >"$tao_mpi/run"
  printf '#!/bin/sh\nexec %s/run shell "$@"\n' "$tao_mpi" >"$tao_mpi/shell"
  chmod +x "$tao_mpi/run" "$tao_mpi/shell"
  tao_default HYDRA_LAUNCHER rsh
  tao_default HYDRA_LAUNCHER_EXEC "$tao_mpi/shell"
  # Open MPI 5 has the first of each pair, and 4 the second.
  for tao_name in PRTE_MCA_plm_ssh OMPI_MCA_plm_rsh; do
    tao_default "${tao_name}_agent" "$tao_mpi/shell"
    tao_default "${tao_name}_no_tree_spawn" 1
  done
  for tao_name in PRTE_MCA_prte OMPI_MCA_orte; do tao_default "${tao_name}_keep_fqdn_hostnames" 1; done
}

# A launcher that gets SIGTERM kills its ranks within a second, before they can save.
tao_launches_trainer() {
  case $(tr '\0' ' ' <"/proc/$1/cmdline") in *"$tao_config/mpi.py serve"*) return ;; esac
  case $(cat "/proc/$1/comm") in mpirun* | mpiexec* | prterun | orterun | prted | orted | hydra_*) ;; *) return 1 ;; esac
}

tao_end_launcher() {
  [ "$NODE_RANK" = 0 ] && [ -z "$tao_stopped" ] && [ -e "$tao_mpi/began" ] || return 0
  # After a failure one of the others may be gone.
  [ "$tao_code" = 0 ] || { "$tao_mpi/run" end 0 2>/dev/null; return 0; }
  "$tao_mpi/run" end 120 || tao_refuse PeerNotFound "the other pods could not be told of the end"
}
