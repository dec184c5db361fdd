# The failures that a job's output can show. Where several rules match one failure, the first wins.
# docs/failures.md explains the keys. Patterns are Python's regular expressions, and match case.

rules:
  # ---- The node

  - reason: GpuFault
    retry: elsewhere
    summary: A GPU had a hardware fault.
    remedy: Run on another node. Have this one checked (`nvidia-smi -q`, Xid lines in `dmesg`) and its GPU reset.
    fatal:
      - '(?i:uncorrectable (?:ECC|NVLink) error (?:encountered|detected))'
      - '(?:CUDA_ERROR_|cudaError)(?:ECC|NVLINK|Nvlink)_?(?i:uncorrectable)|CUDA_ERROR_CONTAINED|cudaErrorContained'
      - 'Invalid access of peer GPU memory over nvlink|(?i:cuda.{0,40}hardware stack error)'
      - 'fallen off the bus|GPU is lost|GPU requires (?:reset|restart)|NVML(?:Error_|_ERROR_)(?:GpuIsLost|GPU_IS_LOST|ResetRequired)'
      - 'Unable to determine the device handle for (?:GPU|gpu)|nvmlDeviceGetHandleByIndex.{0,60}(?:failed|Unknown Error)'
      - 'CUDA-capable devices?(?:\(s\))? (?:is/)?are busy or unavailable|cudaErrorDevicesUnavailable|CUDA_ERROR_DEVICE_UNAVAILABLE'
      - 'Insufficient External Power|Interrupt Request Issue|Corrupted infoROM|RmInitAdapter failed|row remap\w* failure'
      - 'the launch timed out and was terminated|CUDA_ERROR_LAUNCH_TIMEOUT'
      # Other Xids, such as 13, 31, 43 and 45, come from a faulty or a stopped program. NVIDIA says to ignore 63, 92 and 121.
      - '(?i:\bXid\b(?: \([^)]{0,40}\))?(?: error)?[ :=]{1,3})(?:4[68]|6[124]|7[49]|9[45]|109|11[09]|120|136|140|14[3-9]|15[0568])\b'
      - '\bSXid\b.{0,80}Fatal'
    explains: [NoGpu, CudaError, CudaLaunchFailure, CudaLibraryError, NcclTransport]

  - reason: OldDriver
    retry: elsewhere
    summary: The node's NVIDIA driver is too old for the job.
    remedy: Upgrade the node's driver, pick newer nodes with `node_selector`, or use an image for an older CUDA.
    fatal:
      - 'NVIDIA driver on your system is too old|CUDA driver version is insufficient|cudaErrorInsufficientDriver'
      - 'unsupported display driver / cuda driver combination|SYSTEM_DRIVER_MISMATCH|cudaErrorSystemDriverMismatch'
      - 'forward compatibility was attempted on non supported HW|COMPAT_NOT_SUPPORTED_ON_DEVICE'
      - 'PTX was compiled with an unsupported toolchain|UNSUPPORTED_PTX_VERSION|requires a newer (?:CUDA )?driver'
      - 'unsatisfied condition: cuda>='
    common:
      - '^tao: (?:driver|CUDA) \S+ on this node is older than the minimum'
      - 'This container was built for NVIDIA Driver Release'
    explains: [NoGpu, NcclTransport]

  - reason: FabricManager
    retry: elsewhere
    summary: The node's NVLink fabric is not ready.
    remedy: Run on another node. On this one, check that nvidia-fabricmanager runs, in the driver's version, and reset the GPUs.
    fatal:
      - 'system not yet initialized|SYSTEM_NOT_READY|cudaErrorSystemNotReady'
      - '(?i:fabric ?manager).{0,80}(?:not (?:running|started|ready)|failed|mismatch)'
      - 'NVLink SHARP \(NVLS\) Multicast|transport/nvls\.cc:\d+ NCCL WARN Cuda failure (?!2 )'
    explains: [NoGpu, NcclTransport]

  - reason: DriverFault
    retry: elsewhere
    summary: The node's NVIDIA driver does not work.
    remedy: >-
      Run on another node. This one needs its driver modules (nvidia, nvidia_uvm) loaded again or a reboot, as after an
      upgrade that left a version mismatch. If every node fails so, check the image's own NVIDIA libraries.
    fatal:
      - '(?:Driver/library|NVML/RM) version mismatch|LibRmVersionMismatch|LIB_RM_VERSION_MISMATCH'
      - 'kernel version \S+ does not match DSO version|NVRM: API mismatch'
      - 'Failed to initialize NVML|NVML(?:Error_|_ERROR_)(?:Unknown|UNKNOWN|DriverNotLoaded|DRIVER_NOT_LOADED|Timeout)'
      - 'nvmlInit(?:_v2|WithFlags)?\w*\(\w*\) failed|NVML_SUCCESS == .{0,40}nvmlInit'
      - 'communicate with the NVIDIA driver|^No devices were found$'
      - 'CUDA unknown error|CUDA driver initialization failed|cuInit.{0,40}(?:CUDA_ERROR_UNKNOWN|unknown error|UNKNOWN ERROR|999)'
      - 'cudaGetDeviceCount\(\).{0,200}Error (?:3|101|304|999):|(?i:cuda failure) (?:999 )?.unknown error'
      - 'OS call failed or operation not supported on this OS|MPS (?:client failed to connect|server is not ready)'
    common:
      - 'Can.t initialize NVML|/dev/nvidia(?:-uvm|ctl|\d).{0,60}(?:No such|Input/output|not permitted)'
    explains: [NoGpu, NcclTransport]

  # ---- Memory

  - reason: GpuInUse
    retry: elsewhere
    once: true
    only_if: gpu_held_by_others
    summary: A GPU ran out of memory, most of which another process holds.
    remedy: >-
      Either a stray process is on this node's GPU (see `nvidia-smi` there), or several of the job's own processes use the
      same GPU. For the second, select each one's device by LOCAL_RANK, and load checkpoints with `map_location`.
    fatal: ['CUDA out of memory']

  - reason: CudaOutOfMemory
    summary: A GPU ran out of memory.
    remedy: >-
      Lower the batch size or the input size, use mixed precision, or pick larger GPUs. Against fragmentation, put
      PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True in `env_vars`. More `memory` does not help.
    fatal:
      - 'CUDA out of memory|torch\.(?:cuda\.)?OutOfMemoryError|cupy\.cuda\.memory\.OutOfMemoryError'
      - '(?i:cuda (?:runtime |driver )?(?:error|failure)).{0,40}out of memory|\[CUDA\]: out of memory|Error 2: out of memory'
      - 'CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CU(?:BLAS|DNN|FFT|SOLVER|SPARSE)_(?:STATUS_)?ALLOC(?:ATION)?_FAILED'
      - 'Failed to CUDA (?:c|m)alloc|DEVICE_ALLOCATION_FAILED|NVML_SUCCESS == r INTERNAL ASSERT FAILED'
      - 'OOM when allocating tensor|ResourceExhaustedError|RESOURCE_EXHAUSTED: (?:Out of memory|[Ff]ailed to allocate)'
      - 'No available memory for the cache blocks|Can.t allocate \d+ bytes on device'
    explains: [NcclTransport]

  - reason: DeviceSideAssert
    summary: An assertion failed in a CUDA kernel.
    remedy: >-
      Look for a label or index out of range, such as a category id that `dataset.num_classes` does not exceed, or for
      NaN values. CUDA_LAUNCH_BLOCKING=1 in `env_vars` shows the failing call.
    fatal: ['device-side assert triggered', 'thread: \[\d+,\d+,\d+\] Assertion ']
    explains: [CudaError, CudaLaunchFailure, CudaLibraryError, NcclTransport]

  - reason: SharedMemory
    summary: Shared memory (/dev/shm) ran out.
    remedy: Raise `shm_size`, and `memory` with it, which includes it; or use fewer data loader workers.
    signal: SIGBUS
    fatal:
      - 'killed by signal: Bus error|Unexpected bus error encountered in worker|Fatal Python error: Bus error'
      - 'Caught signal 7 \(Bus error'
      - 'unable to (?:write to|resize) file </torch_|unable to allocate shared memory'
      - 'Error while creating shared memory segment|failed to extend /dev/shm/|posix_fallocate failed'
      - '/dev/shm.{0,200}No space left on device|No space left on device.{0,20}/dev/shm'
    explains: [NcclTransport]

  - reason: LockedMemory
    summary: InfiniBand could not lock or register memory.
    remedy: >-
      Raise the memlock limit (`ulimit -l`): add the capability IPC_LOCK in `pod_overlay`. For GPU memory, the node needs
      the module nvidia-peermem. NCCL_IB_DISABLE=1 in `env_vars` does without InfiniBand, more slowly.
    fatal:
      - 'ibv_(?:reg_(?:dmabuf_)?mr|create_(?:qp|cq|srq))\w*(?:\(.{0,120}\))? failed|RLIMIT_MEMLOCK|max locked memory limit'
      - 'Unable to register memory|fi_mr_reg\w* failed'
    explains: [NcclTransport]

  - reason: OpenFiles
    summary: The program has too many open files (file descriptors).
    remedy: >-
      Raise the limit with `ulimit -n` in the command, close files, use fewer data loader workers, or call
      torch.multiprocessing.set_sharing_strategy("file_system").
    fatal: ['received \d+ items of ancdata', 'unable to open shared memory object']
    common: ['Too many open files']
    explains: [NcclTransport]

  - reason: ProcessLimit
    summary: The program could not start another thread or process.
    remedy: >-
      Use fewer workers, and set OMP_NUM_THREADS and OPENBLAS_NUM_THREADS in `env_vars`; or have the limit on processes
      (the kubelet's podPidsLimit, `ulimit -u`) raised.
    fatal:
      - 'can.t start new thread|pthread_create\(?\)? failed|Thread creation failed|[Ff]ailed to (?:create|spawn) thread'
      - 'fork: (?:retry: )?Resource temporarily unavailable|Cannot create thread|ThreadPoolBuildError'
    common: ['^(?:BlockingIOError|OSError|RuntimeError|\s*what\(\)):\s+(?:\[Errno 11\] )?Resource temporarily unavailable$']

  - reason: HostOutOfMemory
    summary: The pod ran out of main memory.
    remedy: Raise `memory`, or use fewer data loader workers or a smaller cache.
    fatal:
      - 'DataLoader worker \(pid \d+\) is killed by signal: Killed'
      - '^(?:[\w.]*\._?Arr(?:ay|ow))?MemoryError\b|std::bad_alloc|memory allocation of \d+ bytes failed'
      - 'DefaultCPUAllocator: (?:can.t allocate|not enough) memory|cv2\.error.{0,200}Insufficient memory'
      - '\[Errno 12\] Cannot allocate memory|unable to mmap .{0,300}Cannot allocate memory'
      - 'due to the node running low on memory|oom[-_]kill event'

  # ---- Storage

  - reason: DiskFull
    class: ERR_INFRA
    summary: A disk or volume is full, or its quota is used up.
    remedy: >-
      Free or enlarge the volume that the job writes to, or keep fewer checkpoints. If it has room, the storage failed a
      write: check its server.
    fatal: ['PytorchStreamWriter failed writing file', 'inline_container\.cc:\d+\] \. unexpected pos']
    common: ['(?i:No space left on device|Disk quota exceeded|Not enough disk space|database or disk is full)']

  - reason: StorageFault
    retry: yes
    summary: A volume failed to read or write.
    remedy: >-
      Such faults of a network file system or a mount usually pass, and a new attempt mounts it afresh. If the same file
      fails again, check that file, the storage server and its free space.
    common:
      - 'Stale (?:NFS )?file handle|Input/output error|Remote I/O error|Transport endpoint is not connected'
      - 'Cannot send after transport endpoint shutdown|Communication error on send|Host is down|No locks available'
      - 'Software caused connection abort: .?/|Connection timed out: .?/|Device or resource busy: .{0,300}\.nfs|disk I/O error'

  - reason: CorruptCheckpoint
    summary: A checkpoint or model file is corrupt, or was cut short.
    remedy: >-
      Delete or replace the truncated file, since every attempt would load it again. It may also be a Git LFS pointer or
      an error page. Save checkpoints under another name first, and then rename them.
    fatal:
      - 'PytorchStreamReader failed (?:reading|locating)|unexpected EOF, expected \d+ more bytes|storage has wrong (?:byte )?size'
      - 'UnpicklingError: (?:pickle data was truncated|invalid load key)|^EOFError: Ran out of input|Invalid magic number; corrupt'
      - 'Error while deserializing header|MetadataIncompleteBuffer|HeaderToo(?:Large|Small)|InvalidHeaderDeserialization'
      - 'DataLossError.{0,200}(?:checkpoint|table)|Unable to (?:synchronously )?open file \((?:truncated file|file signature not found)'

  - reason: CorruptData
    summary: A data file is corrupt, truncated or in another format.
    remedy: Find the file, and fetch it again or leave it out.
    common:
      - 'image file is truncated|cannot identify image file|broken data stream|BadZipFile|BadGzipFile|tarfile\.ReadError'
      - 'Compressed file ended before|zlib\.error|Parquet magic bytes not found|corrupted record at|Invalid JPEG data|libpng error'

  - reason: CheckpointMismatch
    summary: The checkpoint does not fit the model.
    remedy: Use the model settings that it was trained with, such as the backbone and num_classes, or load only the layers that match.
    fatal: ['Error\(s\) in loading state_dict', 'loaded state dict (?:contains|has) a ']

  # ---- The job's GPUs and libraries

  - reason: NoGpu
    class: ERR_INFRA
    summary: The program found no GPU in its container.
    remedy: >-
      Check that `gpu_count` is above 0. Where NVIDIA's runtime is not the nodes' default, the pod needs its
      `runtimeClassName`. If both are right, check this node's driver.
    common:
      - 'Found no NVIDIA driver|No CUDA GPUs are available|no CUDA-capable device is detected|No supported gpu backend found'
      - 'ProcessGroupNCCL is only supported with GPUs|But your machine only has: \[\]|torch\.cuda\.is_available\(\)(?: is|:) False'
      - 'lib(?:cuda|nvidia-ml)\.so\.1: cannot open|NVML Shared Library Not Found|Unable to initialize backend .cuda'
      - '(?i:CUDA (?:is )?(?:not available|unavailable))|Invalid CUDA .device='

  - reason: GpuCount
    summary: The program asked for a GPU that its pod does not have.
    remedy: Start no more processes on a node than `gpu_count`, and count devices from 0, by LOCAL_RANK.
    fatal: ['invalid device ordinal', 'But your machine only has: \[\d', 'device >= 0 && device < num_gpus']

  - reason: CudaLaunchFailure
    retry: elsewhere
    once: true
    summary: A CUDA kernel died, of a hardware fault or of a bug in the kernel.
    remedy: >-
      Another node tells which. If it fails there too, CUDA_LAUNCH_BLOCKING=1 in `env_vars` shows the call. Otherwise
      have this node checked for Xid lines in `dmesg`.
    fatal:
      - 'unspecified launch failure|CUDA_ERROR_LAUNCH_FAILED|cudaErrorLaunchFailure'
      - 'CUDA (?:driver )?error: unknown error|CUDA_ERROR_UNKNOWN|cudaErrorUnknown|CUDA (?:driver )?error: device not ready'
    explains: [NcclTransport]

  - reason: CudaError
    summary: A CUDA kernel failed.
    remedy: >-
      Check that the image supports this GPU's architecture. CUDA_LAUNCH_BLOCKING=1 in `env_vars` shows the failing call.
      If it fails on one node only, suspect that node's hardware.
    fatal:
      - 'an illegal (?:memory access|instruction) was encountered|CUDA_ERROR_ILLEGAL_(?:ADDRESS|INSTRUCTION)'
      - 'no kernel image is available|CUDA_ERROR_NO_BINARY_FOR_GPU|invalid device function|device kernel image is invalid'
      - '(?i:CUDA (?:error|failure)).{0,8}(?:misaligned address|invalid (?:configuration )?argument|too many resources requested)'
      - '(?i:CUDA (?:error|failure)).{0,8}(?:named symbol not found|invalid resource handle|operation not (?:permitted|supported))'
    explains: [NcclTransport]

  - reason: CudaAfterFork
    summary: CUDA could not be initialized, as happens in a process that was forked after its parent had used CUDA.
    remedy: Keep CUDA out of data loader workers, or use the start method "spawn". If nothing forks, check the node's driver.
    fatal: ['Cannot re-initialize CUDA in forked subprocess', 'CUDA error: initialization error']

  - reason: CudaLibraryError
    summary: cuDNN, cuBLAS or another CUDA library failed, most often because GPU memory ran out.
    remedy: >-
      Lower the batch size. If memory is free, look for a wrong shape or an index out of range with CUDA_LAUNCH_BLOCKING=1
      in `env_vars`, and check that the image has one version of each library, which supports this GPU. If it fails
      on one node only, suspect that node's hardware.
    fatal:
      - 'Unable to find a valid cuDNN algorithm|(?:FIND|GET) was unable to find an engine|Failed to get convolution algorithm'
      - 'DNN library (?:is not found|initialization failed)|Blas \w+ launch failed'
    common: ['\bCU(?:BLAS|DNN|FFT|SOLVER|SPARSE|RAND)_(?:STATUS_)?(?:NOT_|INTERNAL_|EXEC|MAPPING|INVALID|BAD_|ARCH|VERSION|SUBLIB)']

  # ---- Between the ranks, and lasting

  - reason: PortInUse
    summary: The port on which the ranks meet is already in use.
    remedy: Start one launcher in each pod, or choose another `master_port`. With hostNetwork, another job on the node may hold it.
    common: ['EADDRINUSE|(?i:address already in use)']
    explains: [NcclTransport]

  - reason: NcclInterface
    summary: NCCL or gloo found no usable network interface.
    remedy: Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to one that the pod has, usually eth0, and check NCCL_NET and NCCL_IB_HCA.
    fatal:
      - 'no socket interface found|No interface found|Unable to find (?:address|interface) for|ifa != nullptr'
      - 'Error: network \w+ not found|Failed to initialize any NET plugin|NET/OFI.{0,80}[Ii]nitialization failed'
      - 'ibv_modify_qp failed.{0,40}(?:Invalid argument|No such device|No data available|Network is unreachable)'
    explains: [NcclTransport]

  - reason: NcclMisuse
    summary: The ranks used NCCL wrongly.
    remedy: >-
      Give each process a GPU of its own: start no more of them than `gpu_count`, and not on time-sliced GPUs. All ranks
      must call the same collectives, with the same NCCL version. NCCL_DEBUG=WARN in `env_vars` shows more.
    fatal:
      - 'Duplicate GPU detected|ncclInvalid(?:Usage|Argument)|NCCL.{0,200}invalid (?:usage|argument)'
      - 'Mismatched NCCL version|Message truncated ?: rece|wrong (?:magic|type) \S+ !=|op\.preamble\.length <= op\.nbytes'
      - 'Detected mismatch between collectives|DDP expects same model across all ranks'
    explains: [NcclTransport]

  - reason: NcclImex
    summary: NVLink between nodes does not work in this pod, as when it has no IMEX channel.
    remedy: >-
      Claim an IMEX channel in `pod_overlay`, as from a ComputeDomain of NVIDIA's DRA driver. NCCL_MNNVL_ENABLE=0 in
      `env_vars` does without, more slowly.
    fatal: ['MNNVL .{0,40}is available but not (?:working|supported) on this system']
    explains: [NcclTransport, CudaError]

  - reason: NcclPeerAccess
    summary: The node's GPUs cannot reach each other's memory (P2P).
    remedy: Put NCCL_P2P_DISABLE=1 or NCCL_CUMEM_ENABLE=0 in `env_vars`, or have ACS and the IOMMU checked on the nodes.
    fatal: ['peer access is not supported between|peer mapping resources exhausted|failed to open CUDA IPC handle']
    explains: [NcclTransport]

  - reason: LaunchError
    summary: The ranks were not started as the program expects.
    remedy: Start it with torchrun and $NNODES, $NPROC_PER_NODE, $NODE_RANK, $MASTER_ADDR and $MASTER_PORT, as docs/multi-node.md shows.
    fatal:
      - 'Error initializing torch\.distributed using|Default process group has not been initialized|process group twice'
      - 'Distributed package doesn.t have (?:NCCL|MPI)|unrecognized arguments: --local[-_]rank|not enough slots available'
      - '^KeyError: .(?:LOCAL_RANK|RANK|WORLD_SIZE|MASTER_ADDR).$'

  - reason: NcclStartTimeout
    summary: One of the first collectives ran into its timeout.
    remedy: >-
      Either a rank was still busy, as with preparing data: do that first, or raise the `timeout` of init_process_group. Or
      NCCL hangs on this network or these GPUs: try NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 in `env_vars`.
    follows_peer: true
    fatal: ['collective operation timeout: WorkNCCL\(SeqNum=1?\d,']

  # ---- The program and its image

  - reason: SpecError
    summary: The spec or an argument does not fit the program's schema.
    remedy: >-
      Correct the key that the message names. `tao-airflow networks NAME` lists TAO's keys, and with `tao_version` such a
      mistake is refused before the job starts.
    fatal:
      - "(?:^|Error: )Key '.{0,200}' (?:not in '\\w+'|is not in struct)"
      - '(?:^|Error: )Value .{0,400}(?:could not be converted to|is not a valid bool|is incompatible with type)'
      - "(?:^|Error: )(?:Incompatible value '|Merge error: |Invalid (?:type|value) assigned)"
      - "(?:^|Error: )(?:field '.{0,200}' is not Optional|Interpolation key '.{0,200}' not found)"
      - '(?:^|Error: )Cannot merge \w+Config|^Missing mandatory value: '
      - '(?:^|Exception: )(?:Error parsing override|Ambiguous value for argument|Could not append to config)'
      - "(?:^|Exception: )(?:mismatched input|extraneous input|no viable alternative at input|missing EQUAL at) '"
    common:
      - "(?:^|Exception: )(?:Error merging (?:override|'.{0,200}' with schema)|Could not override ')"
      - "^Cannot find primary config|^In '.{0,200}': Could not find '"

  - reason: MissingLibrary
    summary: The image lacks a package or library, or has one of the wrong version.
    remedy: List a Python package in the job's `requirements`, and ship your own modules with `code`. A library must be in the image, built for its Python, PyTorch and CUDA.
    common:
      - '^(?:ModuleNotFoundError|ImportError)\b|: No module named |Error locating target .|cannot open shared object file|error while loading shared libraries'
      - 'undefined symbol|version .(?:GLIBC|GLIBCXX|CXXABI)_[\d.]+. not found|Torch not compiled with CUDA|Could not load library lib'
      - 'Error building extension|CUDA_HOME (?:does not exist|environment variable is not set)|Failed to find C compiler'
      - 'operator torchvision::\w+ does not exist|numpy\.dtype size changed|cuDNN version incompatib|Ninja is required|libdevice not found'

  - reason: UserWithoutName
    summary: The pod's user id (uid) has no name.
    remedy: Set USER and HOME in `env_vars`. If the program reads /etc/passwd itself, run it as a user that the image has.
    fatal: ['getpwuid\(\): uid not found', 'No username set in the environment']

  - reason: Diverged
    summary: Training produced NaN or infinite values.
    remedy: Lower the learning rate, clip gradients, or use bf16 or fp32 in place of fp16. Check the data for invalid labels and boxes.
    common:
      - '(?i:loss (?:is|became|went to|=) ?(?:nan|inf|infinite|non-finite)\b)|(?i:(?:Error|Exception): .{0,200}\bnans?\b(?![-_./]\w))'
      - 'matrix contains invalid numeric entries|cost matrix is infeasible|loss scale already at minimum|is non-finite|has diverged'
      - '^AssertionError.{0,300}assert \(boxes\w*\[:, 2:\] >= boxes\w*\[:, :2\]\)'

  # ---- Remote services

  - reason: ServiceRefused
    summary: A remote service refused the request.
    remedy: Check the address, and the token or key in `secrets` and its rights. A gated model needs its terms accepted.
    common:
      - '\b(?:40[0-7]|41\d|422) Client Error|HTTP (?:Error |error |status |Status )?:? ?(?:40[0-7]|41\d|422)\b'
      - "Client error '(?:40[0-7]|41\\d|422) |(?:status|Status)(?: ?code)?[ :=]+(?:40[0-7])\\b|ERROR (?:40[0-7]):|returned error: 40[0-7]"
      - 'GatedRepoError|gated repo|(?:Repository|Revision|\bEntry)NotFoundError|NoCredentialsError|DefaultCredentialsError'
      - 'An error occurred \((?:AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch|NoSuch\w+|40[0134])\w*\)'
      - 'api_key not configured|No API key configured|AuthenticationError|api_core\.exceptions\.(?:Forbidden|NotFound|Unauth)'

  - reason: ServiceUnreachable
    summary: A remote service cannot be reached from the pod.
    remedy: >-
      Check its address, and the cluster's DNS, proxy, certificates and NetworkPolicies. Without internet access, put the
      files on a volume or in `inputs`.
    common:
      - 'CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|Tunnel connection failed: 40[37]|OfflineModeIsEnabled|outgoing traffic has been disabled'
      - '(?:urlopen error|ConnectionPool|gaierror|ConnectError|NewConnectionError|NameResolutionError).{0,600}(?:Name or service not known|Network is unreachable)'
      - 'ConnectionPool\(host=.(?:localhost|127\.0\.0\.1).{0,600}Connection refused'

  # ---- Between the ranks, and passing. These may only follow another rank's crash.

  - reason: NcclTransport
    retry: yes
    follows_peer: true
    summary: A collective ran into its timeout, because a rank hung or the network failed.
    remedy: >-
      If it recurs at the same step, the ranks do not all call the same collective, or one is slow, as in validation or
      saving: raise the `timeout` of init_process_group. Otherwise check the network and the nodes.
    fatal: ['Watchdog caught collective operation timeout|NCCL.{0,80}watchdog got stuck|failed to pass monitoredBarrier']

  - reason: NcclTransport
    retry: yes
    follows_peer: true
    summary: The ranks lost contact with each other.
    remedy: >-
      If no other rank crashed or exited first, check the network: its links, its DNS, and that no NetworkPolicy blocks
      traffic between the pods. Try NCCL_SOCKET_IFNAME or NCCL_IB_DISABLE=1 in `env_vars`. NCCL_DEBUG=INFO shows the transport.
    fatal:
      - '\bnccl(?:System|Remote|Internal|UnhandledCuda)Error\b|NCCL (?:error in|[Ee]rror[: ]+(?:\d|remote|unhandled|internal)|communicator was aborted)'
      - 'NCCL WARN.{0,200}(?:Connection (?:closed by remote|reset by) peer|Got completion .{0,80}(?:error|status)|async (?:fatal )?event)'
      - 'NET/OFI.{0,80}completed with error|[Tt]ransport retry count(?:er)? exceeded'
      - '\bDist(?:Backend|Network|Store)Error\b|\bRendezvous(?:Connection|Timeout|Closed|State)Error\b|\bHorovodInternalError\b'
      - 'gloo/transport/.{0,200}(?:Connection (?:closed|reset|refused)|Read error|Timed out|Broken pipe)'
      - 'Gloo connectFullMesh failed|gloo::IoException|ORTE has lost communication|[Cc]oordination service.{0,200}(?:heartbeat|unavailable)'
      - '^(?:Runtime|Timeout)Error: .{0,80}(?:Socket Timeout|client socket has timed out|store based barrier|c10d key-value store)'
      - '^RuntimeError: (?:Connection reset by peer|Broken pipe|connect\(\) timed out)|Error: host not found: '

  - reason: ServiceFault
    retry: yes
    summary: A remote service failed, limited the rate, or did not answer over the network.
    remedy: >-
      That usually passes. If it does not, check the service, and that pods can reach it (DNS, proxy, NetworkPolicies).
      Data that is fetched through `inputs` is not needed again during training.
    common:
      - '\b(?:5\d\d Server|(?:408|429) Client) Error|HTTP (?:Error |error |status |Status )?:? ?(?:50[0234]|408|429)\b'
      - "(?:Server|Client) error '(?:5\\d\\d|408|429) |(?:status|Status)(?: ?code)?[ :=]+(?:50[0234]|429)\\b|too many (?:50\\d|429) error"
      - 'Too Many Requests|Service (?:Temporarily )?Unavailable|Bad Gateway|Gateway Time-?out|Internal Server Error|(?i:rate limit(?:ed| exceeded| reached))'
      - 'An error occurred \((?:Slow ?Down|InternalError|ServiceUnavailable|RequestTime\w+|Throttling\w*|ExpiredToken|50[0234])\)|reduce your request rate'
      - 'api_core\.exceptions\.(?:ServiceUnavailable|TooManyRequests|InternalServerError|DeadlineExceeded|RetryError)|StatusCode\.UNAVAILABLE'
      - '\b(?:Read|Connect|Socket|Server|FS)Timeout(?:Error)?\b|Read timed out|[Cc]onnection timed out|The (?:read|write|handshake) operation timed out'
      - 'IncompleteRead|ChunkedEncodingError|RemoteDisconnected|RemoteProtocolError|ServerDisconnectedError|ClientPayloadError|ContentTooShortError'
      - 'ResponseStreamingError|EndpointConnectionError|ConnectionClosedError|ServiceRe(?:quest|sponse)Error|Connection (?:aborted|broken)'
      - '(?:requests|urllib3?|httpx|httpcore|aiohttp|botocore|http\.client)\.[\w.]+: .{0,600}(?:Connection (?:reset|refused)|No route to host|timed out)'
      - 'Temporary failure in name resolution|UNEXPECTED_EOF_WHILE_READING|SSLEOFError|Max retries exceeded with url'
      - "couldn't connect to 'https?:|wandb\\S*CommError.{0,200}(?:timed out|[Tt]imeout)|CAS service error|NETWORK_CONNECTION"
      - 'failed (?:with|to return) code (?:5\d\d|429|200 after)|[Rr]etry budget exhausted|All \d+ retry attempts failed'
      - '^curl: \((?:6|7|18|28|35|52|55|56|92)\)|^ConnectionResetError: \[Errno 104\]|[Ss]erver [Dd]isconnected'

  # ---- Little more than the error itself

  - reason: CommandNotFound
    summary: The image lacks a program that the command calls.
    remedy: Check `command`, and that `image` has that program on its PATH, built for the node's architecture. A Python package's program can come from `requirements`.
    common: [': command not found$', '^\S*sh: .{1,300}: not found$', 'executable file not found|(?i:exec format error)|bad interpreter']

  - reason: MissingFile
    summary: A file or folder is missing.
    remedy: 'Check the path against `volumes` and `inputs`: it must be a path inside the pod.'
    common:
      - '\bFileNotFoundError\b|(?i:No such file or directory)'
      - '!_src\.empty\(\)|!ssize\.empty\(\)|can.t open/read file'

  - reason: EmptyDataset
    summary: The data set is empty.
    remedy: Check its path against `volumes` and `inputs`, and that its files and annotations are those that the program expects.
    common: ['num_samples should be a positive integer|Found no valid file for the classes|Found 0 (?:files|images) in']

  - reason: PermissionDenied
    summary: The program may not read, write or run a file.
    remedy: >-
      Check the file's owner and mode, and that its volume is not read-only. `pod_overlay` can set the pod's
      `securityContext` (`runAsUser`, `fsGroup`).
    common: ['\bPermissionError\b', '(?i:Permission denied|Read-only file system)']

  - reason: Killed
    signal: SIGKILL
    summary: A process was killed (SIGKILL), most likely because main memory ran out.
    remedy: Raise `memory`, or use fewer processes or data loader workers. If memory was free, look for what kills processes on the node.

  - reason: Crash
    signal: SIGILL
    summary: A process used an illegal instruction, which this node's CPU lacks.
    remedy: Use libraries that are built for this CPU (AVX2, AVX-512), or pick newer nodes with `node_selector`.
    common: ['Illegal instruction']

  - reason: Crash
    signal: SIGSEGV
    summary: A process crashed in native code, with a segmentation fault (SIGSEGV).
    remedy: PYTHONFAULTHANDLER=1 in `env_vars` shows where. Check that the image's libraries suit each other.
    common: ['Segmentation fault', 'double free or corruption|free\(\): invalid|corrupted (?:size|double-linked)|malloc\(\): ']

  - reason: WorkerDied
    summary: A worker process died without a word, most often because main memory or shared memory ran out.
    remedy: Raise `memory` or `shm_size`, or use fewer workers. With no workers (num_workers=0), an error in the data shows itself.
    second_hand: true
    common:
      - 'DataLoader worker .{0,200}exited unexpectedly|BrokenProcessPool|subprocesses has abruptly died'
      - 'Pin memory thread exited unexpectedly'
