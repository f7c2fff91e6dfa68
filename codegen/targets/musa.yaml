# Moore Threads. docs/porting.md explains the keys.
# Checked against Moore Threads' loader header for MUSA 5.3, torch_musa, and programs that call
# muBLAS and MCCL, not a GPU. Unverified: muBLAS's `bf16`, MCCL's `i32`, usable memory,
# `between_hosts`, the S4000's multiprocessors and shared memory, and the S5000's f32 and bf16.
name: musa
sdk:
  name: the MUSA SDK
  variables: [MUSA_HOME, MUSA_PATH]
  folders: [/opt/musa, /usr/local/musa]
  visible_devices: MUSA_VISIBLE_DEVICES
code:
  route: source
  compiler: ["{sdk}/bin/mcc", mcc]
  arguments: [-O2, -std=c++17, --cuda-device-only, "--cuda-gpu-arch={chip}", -o, "{output}", "{source}"]
  extension: mu
  headers: [musa_runtime.h, musa_bf16.h]
  bf16_type: __mt_bfloat16
  bf16_rounding: __float2bfloat16
  shuffle: __shfl_xor_sync(0xffffffff, value, mask, LFC_WARP_WIDTH)
driver:
  files: ["{sdk}/lib/libmusa.so", libmusa.so.1, libmusa.so]
  arguments: pointers
  symbols:
    init: muInit
    error_text: muGetErrorString
    device_count: muDeviceGetCount
    device: muDeviceGet
    device_name: muDeviceGetName
    device_memory: [muDeviceTotalMem_v2, muDeviceTotalMem]
    device_attribute: muDeviceGetAttribute
    retain_context: muDevicePrimaryCtxRetain
    enter_context: muCtxSetCurrent
    release_context: [muDevicePrimaryCtxRelease_v2, muDevicePrimaryCtxRelease]
    free_memory: [muMemGetInfo_v2, muMemGetInfo]
    allocate: [muMemAlloc_v2, muMemAlloc]
    free: [muMemFree_v2, muMemFree]
    pin: [muMemAllocHost_v2, muMemAllocHost]
    unpin: muMemFreeHost
    fill: muMemsetD8Async
    upload: [muMemcpyHtoDAsync_v2, muMemcpyHtoDAsync]
    download: [muMemcpyDtoHAsync_v2, muMemcpyDtoHAsync]
    copy: [muMemcpyDtoDAsync_v2, muMemcpyDtoDAsync]
    priority_range: muCtxGetStreamPriorityRange
    create_stream: muStreamCreateWithPriority
    destroy_stream: [muStreamDestroy_v2, muStreamDestroy]
    finish_stream: muStreamSynchronize
    stream_wait: muStreamWaitEvent
    create_event: muEventCreate
    destroy_event: [muEventDestroy_v2, muEventDestroy]
    record_event: muEventRecord
    finish_event: muEventSynchronize
    elapsed_time: muEventElapsedTime
    load_module: muModuleLoadData
    unload_module: muModuleUnload
    find_kernel: muModuleGetFunction
    launch: muLaunchKernel
  values:
    major_version: 75
    minor_version: 76
    multiprocessor_count: 16
    no_device: 100
    out_of_memory: 2
    non_blocking_stream: 1
    untimed_event: 2
products:
  library: blas
  files: ["{sdk}/lib/libmublas.so", libmublas.so.1, libmublas.so]
  symbols:
    create: mublasCreate
    destroy: mublasDestroy
    set_stream: mublasSetStream
    gemm: mublasGemmEx
    batched_gemm: mublasGemmStridedBatchedEx
  values: {plain: 111, transposed: 112, f32: 0, bf16: 14, compute_f32: 68, algorithm: 0}
collectives:
  # MetaX has another library of this name, so it is taken from the SDK alone.
  files: ["{sdk}/lib/libmccl.so", "{sdk}/lib/libmccl.so.2"]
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
  values: {sum: 0, u8: 1, i32: 2, f32: 7, bf16: 9}
chips:
  mp_22:
    versions: [2.2]
    warp_width: 128
    shared_memory: 28KiB # what the older S70 has, so a lower bound
    code:
      # torch_musa uses this intrinsic, not __shfl_xor_sync, to span 128 lanes. It takes an int, and
      # 127 is the last lane.
      shuffle: >-
        __builtin_bit_cast(__typeof__(value),
        __musa_shfl_xor_sync_i32(__builtin_bit_cast(int, value), mask, 127))
      mma: __musa_bfmma_m32n32k16_mma(d, a, b, c, 0, 0, 0, 0, 1, 1)
    mma: # the call and its layouts are as in MUTLASS
      a: {lanes: [k2, k4, m1, m2, m4, m8, k8], registers: [k1, m16]}
      b: {lanes: [k2, k4, n1, n2, n4, n8, k8], registers: [k1, n16]}
      c: {lanes: [n1, n2, n4, m1, m2, n8, m4], registers: [n16, m8, m16]}
    cards:
      s4000:
        card: MTT S4000
        multiprocessors: 64
        memory: 44GiB
        tflops: {f32: 25, bf16: 100}
        gigabytes_per_second: {memory: 768, within_host: 120, between_hosts: 25}
  mp_31:
    versions: [3.1]
    warp_width: 32
    shared_memory: 192KiB
    code: {mma: "__musa_wmma_m16n16k16_mma(d, a, b, c, 0, 0, 0, 0, 0, 1, 3)"}
    mma: # likewise
      a: {lanes: [k2, k4, m1, m2, m4], registers: [k1, k8, m8]}
      b: {lanes: [k2, k4, n1, n2, n4], registers: [k1, k8, n8]}
      c: {lanes: [n1, n2, n4, m1, m2], registers: [n8, m4, m8]}
    cards:
      s5000:
        card: MTT S5000
        multiprocessors: 60 # some report 56
        memory: 78GiB
        tflops: {f32: 30, bf16: 500, fp8: 1000}
        gigabytes_per_second: {memory: 1600, within_host: 392, between_hosts: 50}
