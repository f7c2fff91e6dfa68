# An NVIDIA GPU, driven as one of a vendor without an LLVM back end is: C++ for its own compiler,
# plain BLAS, and generated attention. It is slower than cuda:sm_90, and proves that route.
# Names, values and flags were checked against CUDA 13.0's headers, cuBLAS and nvcc, but not 12's.
name: nvcc
like: cuda:sm_90
code:
  route: source
  features: none
  compiler: ["{sdk}/bin/nvcc", nvcc]
  arguments: [-cubin, -O3, "-arch={chip}", -o, "{output}", "{source}"]
  extension: cu
  headers: [cuda_bf16.h]
  bf16_type: __nv_bfloat16
  bf16_rounding: __float2bfloat16
  shuffle: __shfl_xor_sync(0xffffffff, value, mask)
  mma: >-
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
    {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
    : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]),
    "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]))
products:
  library: blas
  fp8: none
  files: [libcublas.so.13, "{sdk}/lib64/libcublas.so.13", libcublas.so.12]
  symbols:
    create: cublasCreate_v2
    destroy: cublasDestroy_v2
    set_stream: cublasSetStream_v2
    gemm: cublasGemmEx
    batched_gemm: cublasGemmStridedBatchedEx
    set_workspace: cublasSetWorkspace_v2
    set_math_mode: cublasSetMathMode
  values:
    plain: 0
    transposed: 1
    f32: 0
    bf16: 14
    compute_f32: 68
    algorithm: -1
    math_mode: 16 # partial sums are never rounded to bf16
experts: none
attention: none
chips:
  sm_90: {}
