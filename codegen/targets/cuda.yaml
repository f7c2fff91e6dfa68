# NVIDIA. docs/porting.md explains the keys.
name: cuda
warp_width: 32
shared_memory: 48KiB
dynamic_shared_memory: 99KiB # an A100 has 163, but its code also runs on sm_86
mma: # mma.sync.m16n8k16
  a: {lanes: [k2, k4, m1, m2, m4], registers: [k1, m8, k8]}
  b: {lanes: [k2, k4, n1, n2, n4], registers: [k1, k8]}
  c: {lanes: [n2, n4, m1, m2, m4], registers: [n1, m8]}
  with: [ldmatrix, cp.async]
sdk:
  name: NVIDIA's driver and the CUDA toolkit
  variables: [CUDA_HOME, CUDA_PATH]
  folders: [/usr/local/cuda]
  python_package: nvidia
  visible_devices: CUDA_VISIBLE_DEVICES
code:
  route: nvvm
driver:
  files: [libcuda.so.1]
  arguments: pointers
  symbols:
    init: cuInit
    error_text: cuGetErrorString
    device_count: cuDeviceGetCount
    device: cuDeviceGet
    device_name: cuDeviceGetName
    device_memory: cuDeviceTotalMem_v2
    device_attribute: cuDeviceGetAttribute
    retain_context: cuDevicePrimaryCtxRetain
    enter_context: cuCtxSetCurrent
    release_context: cuDevicePrimaryCtxRelease_v2
    free_memory: cuMemGetInfo_v2
    allocate: cuMemAlloc_v2
    free: cuMemFree_v2
    pin: cuMemAllocHost_v2
    unpin: cuMemFreeHost
    fill: cuMemsetD8Async
    upload: cuMemcpyHtoDAsync_v2
    download: cuMemcpyDtoHAsync_v2
    copy: cuMemcpyDtoDAsync_v2
    priority_range: cuCtxGetStreamPriorityRange
    create_stream: cuStreamCreateWithPriority
    destroy_stream: cuStreamDestroy_v2
    finish_stream: cuStreamSynchronize
    stream_wait: cuStreamWaitEvent
    create_event: cuEventCreate
    destroy_event: cuEventDestroy_v2
    record_event: cuEventRecord
    finish_event: cuEventSynchronize
    elapsed_time: [cuEventElapsedTime_v2, cuEventElapsedTime]
    load_module: cuModuleLoadData
    unload_module: cuModuleUnload
    find_kernel: cuModuleGetFunction
    launch: cuLaunchKernel
    set_kernel_attribute: cuFuncSetAttribute
    encode_tensor_map: cuTensorMapEncodeTiled
    version: cuDriverGetVersion
    begin_capture: cuStreamBeginCapture_v2
    end_capture: cuStreamEndCapture
    destroy_graph: cuGraphDestroy
    instantiate: cuGraphInstantiateWithFlags
    upload_graph: cuGraphUpload
    launch_graph: cuGraphLaunch
    destroy_instance: cuGraphExecDestroy
  values:
    major_version: 75
    minor_version: 76
    multiprocessor_count: 16
    no_device: [100, 34] # the second is from the toolkit's stub
    out_of_memory: 2
    non_blocking_stream: 1
    untimed_event: 2
    dynamic_shared_memory: 8
    map_u8: 0
    map_f32: 7
    map_bf16: 9
    swizzle_32: 1
    swizzle_64: 2
    swizzle_128: 3
    l2_promotion: 2 # 128 bytes
    relaxed_capture: 2
    instantiate_flags: 8 # a channel's kernels keep their stream's priority
products: {library: cublaslt}
experts: {library: cutlass}
attention:
  library: cudnn
  forward: [alibi, mask, softcap, wide_heads]
  backward: [alibi, mask]
  deterministic: [alibi, mask]
collectives:
  files: [libnccl.so.2, "{sdk}/lib64/libnccl.so.2"]
  host_variable: NCCL_HOSTID
  environment:
    # Streams beyond this many share a queue, where a receive that waits would hold up the others.
    # The queues make a context three times as slow to create.
    CUDA_DEVICE_MAX_CONNECTIONS: 32
    # Kernels of different communicators start in the order of their calls, which all ranks share.
    NCCL_LAUNCH_ORDER_IMPLICIT: 1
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
  sm_80:
    versions: [8.0, 8.6, 8.7, 8.9]
    cards:
      a100:
        card: A100 80 GB
        multiprocessors: 108
        memory: 78GiB
        communicator_memory: 768MiB
        peer_memory: 448MiB
        tflops: {f32: 19.5, bf16: 312}
        gigabytes_per_second: {memory: 2039, within_host: 300, between_hosts: 25}
  sm_86:
    versions: [8.6, 8.7, 8.9]
    cards:
      rtx3090:
        card: RTX 3090
        multiprocessors: 82
        memory: 22GiB
        tflops: {f32: 35.6, bf16: 71}
        gigabytes_per_second: {memory: 936, within_host: 32, between_hosts: 12.5}
  sm_89:
    versions: [8.9]
    code: {features: +ptx84} # for FP8's conversion and mma
    mma: {with: [ldmatrix, cp.async, fp8]}
    products: {fp8: tensor}
    cards:
      l40s:
        card: L40S
        multiprocessors: 142
        memory: 43GiB
        tflops: {f32: 91.6, bf16: 362, fp8: 733}
        gigabytes_per_second: {memory: 864, within_host: 32, between_hosts: 25}
  sm_90:
    versions: [9.0]
    code: {features: +ptx83} # for the fence on tensor maps
    dynamic_shared_memory: 227KiB
    mma: {with: [ldmatrix, cp.async, wgmma, tma, fp8]}
    products: {fp8: block}
    attention:
      backward: [alibi, mask, softcap, wide_heads]
      deterministic: [alibi, mask, softcap, wide_heads]
      ragged: [plain, dropout]
      latent: true
      unmasked_half_tile: true
    cards:
      h100:
        card: H100 SXM
        multiprocessors: 132
        memory: 78GiB
        communicator_memory: 768MiB
        peer_memory: 448MiB
        tflops: {f32: 67, bf16: 989, fp8: 1979}
        gigabytes_per_second: {memory: 3350, within_host: 450, between_hosts: 50}
      h200:
        card: H200
        multiprocessors: 132
        memory: 138GiB
        communicator_memory: 768MiB
        peer_memory: 448MiB
        tflops: {f32: 67, bf16: 989, fp8: 1979}
        gigabytes_per_second: {memory: 4800, within_host: 450, between_hosts: 50}
  sm_100:
    versions: [10.0, 10.3]
    dynamic_shared_memory: 227KiB
    mma: {with: [ldmatrix, cp.async, fp8]}
    products: {fp8: tensor}
    experts: {dated: true}
    attention:
      backward: [alibi, mask, softcap]
      deterministic: none
      ragged: [plain, deterministic]
      latent: true
      tile_registers: 136
    cards:
      b200:
        card: B200
        multiprocessors: 148
        memory: 176GiB
        communicator_memory: 768MiB
        peer_memory: 448MiB
        tflops: {f32: 75, bf16: 2250, fp8: 4500}
        gigabytes_per_second: {memory: 8000, within_host: 900, between_hosts: 50}
  sm_120:
    versions: [12.0, 12.1]
    mma: {with: [ldmatrix, cp.async, fp8]}
    attention: {tile_registers: 136}
    products: {fp8: tensor}
    cards:
      rtx5090:
        card: RTX 5090
        multiprocessors: 170
        memory: 30GiB
        tflops: {f32: 104.8, bf16: 209.5, fp8: 419}
        gigabytes_per_second: {memory: 1792, within_host: 64, between_hosts: 12.5}
