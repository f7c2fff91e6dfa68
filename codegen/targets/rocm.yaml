# AMD Instinct, with ROCm 6 or 7. docs/porting.md explains the keys.
# Names and values were checked against the headers of HIP, hipBLAS and RCCL of ROCm 6, not a GPU.
# Unverified: ROCm 7's headers, `versions`, usable memory, the links, and the MI355X's rates.
name: rocm
warp_width: 64
shared_memory: 64KiB
mma:
  a: {lanes: [m1, m2, m4, m8, k4, k8], registers: [k1, k2]}
  b: {lanes: [n1, n2, n4, n8, k4, k8], registers: [k1, k2]}
  c: {lanes: [n1, n2, n4, n8, m4, m8], registers: [m1, m2]}
sdk:
  name: ROCm
  variables: [ROCM_PATH]
  folders: [/opt/rocm]
  visible_devices: HIP_VISIBLE_DEVICES
environment:
  GPU_MAX_HW_QUEUES: 16 # streams beyond this many share a queue
  NCCL_GRAPH_REGISTER: 0
  # Otherwise rocBLAS grows its workspace by hipFree and hipMalloc, under graphs that still use it.
  ROCBLAS_STREAM_ORDER_ALLOC: 1
code:
  route: rocdl
  mma: llvm.amdgcn.mfma.f32.16x16x16bf16.1k
driver:
  files: ["{sdk}/lib/libamdhip64.so", libamdhip64.so.7, libamdhip64.so.6]
  arguments: pointers
  symbols:
    init: hipInit
    error_name: hipGetErrorString
    device_count: hipGetDeviceCount
    device: hipDeviceGet
    device_name: hipDeviceGetName
    device_attribute: hipDeviceGetAttribute
    set_device: hipSetDevice
    free_memory: hipMemGetInfo
    allocate: hipMalloc
    free: hipFree
    pin: hipHostMalloc
    unpin: hipHostFree
    fill: hipMemsetD8Async
    upload: hipMemcpyHtoDAsync
    download: hipMemcpyDtoHAsync
    copy: hipMemcpyDtoDAsync
    priority_range: hipDeviceGetStreamPriorityRange
    create_stream: hipStreamCreateWithPriority
    destroy_stream: hipStreamDestroy
    finish_stream: hipStreamSynchronize
    stream_wait: hipStreamWaitEvent
    create_event: hipEventCreateWithFlags
    destroy_event: hipEventDestroy
    record_event: hipEventRecord
    finish_event: hipEventSynchronize
    elapsed_time: hipEventElapsedTime
    load_module: hipModuleLoadData
    unload_module: hipModuleUnload
    find_kernel: hipModuleGetFunction
    launch: hipModuleLaunchKernel
    begin_capture: hipStreamBeginCapture
    end_capture: hipStreamEndCapture
    destroy_graph: hipGraphDestroy
    instantiate: hipGraphInstantiateWithFlags
    launch_graph: hipGraphLaunch
    destroy_instance: hipGraphExecDestroy
  values:
    major_version: 23
    minor_version: 61
    multiprocessor_count: 63
    no_device: 100
    out_of_memory: 2
    non_blocking_stream: 1
    untimed_event: 2
    relaxed_capture: 2
    instantiate_flags: 0
products:
  library: blas
  files: ["{sdk}/lib/libhipblas.so", libhipblas.so.3, libhipblas.so.2]
  symbols:
    create: hipblasCreate
    destroy: hipblasDestroy
    set_stream: hipblasSetStream
    set_atomics_mode: hipblasSetAtomicsMode
    gemm: [hipblasGemmEx_v2, hipblasGemmEx] # ROCm 6, and 7
    batched_gemm: [hipblasGemmStridedBatchedEx_v2, hipblasGemmStridedBatchedEx]
  values: {plain: 111, transposed: 112, f32: 0, bf16: 14, compute_f32: 2, algorithm: 160, no_atomics: 0}
collectives:
  files: ["{sdk}/lib/librccl.so", librccl.so.1]
  host_variable: NCCL_HOSTID
  symbols:
    error_name: ncclGetErrorString
    make_id: ncclGetUniqueId
    join: ncclCommInitRank
    destroy: ncclCommDestroy
    abort: ncclCommAbort
    begin_group: ncclGroupStart
    end_group: ncclGroupEnd
    all_reduce: ncclAllReduce
    all_gather: ncclAllGather
    reduce_scatter: ncclReduceScatter
    send: ncclSend
    receive: ncclRecv
    last_error: ncclGetLastError
    async_error: ncclCommGetAsyncError
  values: {sum: 0, u8: 1, i32: 2, f32: 7, bf16: 9}
chips:
  gfx90a:
    versions: [9.0]
    cards:
      mi250x:
        card: MI250X, one of its two dies
        multiprocessors: 110
        memory: 62GiB
        tflops: {f32: 23.9, bf16: 191.5}
        gigabytes_per_second: {memory: 1638, within_host: 100, between_hosts: 25}
      mi210:
        card: MI210
        multiprocessors: 104
        memory: 62GiB
        tflops: {f32: 22.6, bf16: 181}
        gigabytes_per_second: {memory: 1638, within_host: 100, between_hosts: 25}
  gfx942:
    versions: [9.4]
    fp8_encoding: e4m3fnuz
    cards:
      mi300x:
        card: MI300X
        multiprocessors: 304
        memory: 188GiB
        tflops: {f32: 163.4, bf16: 1307, fp8: 2615}
        gigabytes_per_second: {memory: 5300, within_host: 448, between_hosts: 50}
      mi325x:
        card: MI325X
        multiprocessors: 304
        memory: 252GiB
        tflops: {f32: 163.4, bf16: 1307, fp8: 2615}
        gigabytes_per_second: {memory: 6000, within_host: 448, between_hosts: 50}
  gfx950:
    versions: [9.5]
    shared_memory: 160KiB
    code: {mma: llvm.amdgcn.mfma.f32.16x16x32.bf16}
    mma:
      a: {lanes: [m1, m2, m4, m8, k8, k16], registers: [k1, k2, k4]}
      b: {lanes: [n1, n2, n4, n8, k8, k16], registers: [k1, k2, k4]}
    cards:
      mi355x:
        card: MI355X
        multiprocessors: 256
        memory: 284GiB
        tflops: {f32: 157.3, bf16: 2500, fp8: 5000}
        gigabytes_per_second: {memory: 8000, within_host: 538, between_hosts: 50}
