# MetaX. docs/porting.md explains the keys.
# Checked against a copy of mccl.h, bindings of the runtime and mcBLAS, mcTVM and maca-samples, not
# a GPU. Unverified: the `buffer_` values, usable memory and the links. The C500's rates
# are second-hand.
name: maca
warp_width: 64
shared_memory: 64KiB
mma: # as public kernels for the C500 have it
  a: {lanes: [m1, m2, m4, m8, k4, k8], registers: [k1, k2]}
  b: {lanes: [n1, n2, n4, n8, k4, k8], registers: [k1, k2]}
  c: {lanes: [n1, n2, n4, n8, m4, m8], registers: [m1, m2]}
sdk:
  name: the MACA SDK
  variables: [MACA_PATH]
  folders: [/opt/maca, /usr/local/maca]
  visible_devices: MACA_VISIBLE_DEVICES
code:
  route: source
  compiler: ["{sdk}/mxgpu_llvm/bin/mxcc", mxcc]
  arguments: [-O3, -std=c++17, -device-obj, "-offload-arch={chip}", -o, "{output}", "{source}"]
  extension: maca
  headers: [mc_runtime.h, maca_bfloat16.h]
  bf16_type: maca_bfloat16
  bf16_rounding: __float2bfloat16
  shuffle: __shfl_xor_sync(~0ULL, value, mask, LFC_WARP_WIDTH)
  mma: >-
    typedef __NATIVE_VECTOR__(2, int) Words; typedef __NATIVE_VECTOR__(4, float) Sums;
    Sums result = __builtin_mxc_mma_16x16x16bf16(Words{a[0], a[1]}, Words{b[0], b[1]},
    __builtin_bit_cast(Sums, c)); __builtin_memcpy(d, &result, sizeof d)
driver:
  files: ["{sdk}/lib/libmcruntime.so", libmcruntime.so]
  arguments: pointers # as MetaX's Triton and samples pass them
  symbols:
    init: mcInit
    error_name: mcGetErrorString
    device_count: mcGetDeviceCount
    device: mcDeviceGet
    device_name: mcDeviceGetName
    device_attribute: mcDeviceGetAttribute
    set_device: mcSetDevice
    free_memory: mcMemGetInfo
    allocate: mcMalloc
    free: mcFree
    pin: mcMallocHost
    unpin: mcFreeHost
    fill: mcMemsetAsync
    upload: mcMemcpyHtoDAsync
    download: mcMemcpyDtoHAsync
    copy: mcMemcpyDtoDAsync
    priority_range: mcDeviceGetStreamPriorityRange
    create_stream: mcStreamCreateWithPriority
    destroy_stream: mcStreamDestroy
    finish_stream: mcStreamSynchronize
    stream_wait: mcStreamWaitEvent
    create_event: mcEventCreateWithFlags
    destroy_event: mcEventDestroy
    record_event: mcEventRecord
    finish_event: mcEventSynchronize
    elapsed_time: mcEventElapsedTime
    load_module: mcModuleLoadData
    unload_module: mcModuleUnload
    find_kernel: mcModuleGetFunction
    launch: mcModuleLaunchKernel
  values:
    major_version: 75 # as in MACA 3.5; an older binding has 21 and 22
    minor_version: 76
    multiprocessor_count: 16
    no_device: 100
    out_of_memory: 2
    non_blocking_stream: 1
    untimed_event: 2
    buffer_pointer: 1
    buffer_size: 2
    buffer_end: 3
products:
  library: blas
  files: ["{sdk}/lib/libmcblas.so", libmcblas.so]
  symbols:
    create: mcblasCreate
    destroy: mcblasDestroy
    set_stream: mcblasSetStream
    gemm: mcblasGemmEx
    batched_gemm: mcblasGemmStridedBatchedEx
  values: {plain: 0, transposed: 1, f32: 0, bf16: 14, compute_f32: 68, algorithm: -1}
collectives:
  # Moore Threads has another library of this name, so it is taken from the SDK alone.
  files: ["{sdk}/lib/libmccl.so"]
  symbols:
    error_name: mcclGetErrorString
    make_id: mcclGetUniqueId
    join: mcclCommInitRank
    destroy: mcclCommDestroy
    abort: mcclCommAbort
    begin_group: mcclGroupStart
    end_group: mcclGroupEnd
    all_reduce: mcclAllReduce
    all_gather: mcclAllGather
    reduce_scatter: mcclReduceScatter
    send: mcclSend
    receive: mcclRecv
    last_error: mcclGetLastError
  values: {sum: 0, u8: 1, i32: 2, f32: 7, bf16: 9}
chips:
  xcore1000:
    versions: [10.0]
    cards:
      c500:
        card: MetaX C500
        multiprocessors: 104
        memory: 60GiB
        tflops: {f32: 18, bf16: 280}
        gigabytes_per_second: {memory: 1800, within_host: 192, between_hosts: 25}
