// RUN: lfc-opt %s --split-input-file --verify-diagnostics

func.func @f(%bytes: memref<64xi8>) {
  // expected-error @+1 {{covers bytes 16 to 72}}
  %0 = exec.view %bytes[16] : memref<64xi8> -> memref<2x4xf32, strided<[10, 1]>>
  return
}

// -----

func.func @f(%bytes: memref<64xi8>) {
  // expected-error @+1 {{needs a last stride of 1}}
  %0 = exec.view %bytes[0] : memref<64xi8> -> memref<4xf32, strided<[2]>>
  return
}

// -----

exec.buffer @b weights 16
func.func @f() {
  // expected-error @+1 {{needs @b to be a buffer of at least 32 bytes}}
  %0 = exec.address @b : memref<32xi8>
  return
}

// -----

exec.buffer @b weights 16
// expected-error @+1 {{needs @b to be a buffer of at least 20 bytes}}
exec.bucket @g {length = 10, shards = 2, axes = ["dp"], ranks = array<i64: 0>, masters = @b, optimizer = {}}

// -----

exec.buffer @b weights 16
exec.bucket @g {length = 4, shards = 1, axes = [], ranks = array<i64: 0>, masters = @b, optimizer = {}}
// expected-error @+1 {{needs @g to be a bucket of at least 5 elements}}
exec.parameter #graph.segment<name = "a", shape = [4], offset = 1, mean = 0.0 : f32, deviation = 0.0 : f32> in @g

// -----

exec.entry "train" on 0 {
  // expected-error @+1 {{refers to @missing, which is no task}}
  exec.step run @missing[0]
}

// -----

exec.transfer @t @a -> @b on #dist.channel<"activations" over [] of 2 between 0, 1>
exec.entry "train" on 2 {
  // expected-error @+1 {{refers to @t, which is no transfer of rank 2}}
  exec.step start @t[0]
}

// -----

func.func @f(%m: memref<1x4xf32>) {
  // expected-error @+1 {{needs exactly one wait}}
  %0 = exec.start all_reduce on #dist.channel<"gradients" over ["dp"] of 2> %m -> %m : memref<1x4xf32>, memref<1x4xf32>
  return
}

// -----

exec.kernel @k [memref<4xf32>] -> [memref<4xf32>] overwrites [0] alignment 1 {
^bb0(%x: tensor<4xf32>):
  %y = math.exp %x : tensor<4xf32>
  graph.yield %y : tensor<4xf32>
}
func.func @f(%bytes: memref<64xi8>) {
  %a = exec.view %bytes[0] : memref<64xi8> -> memref<4xf32>
  %b = exec.view %bytes[20] : memref<64xi8> -> memref<4xf32>
  // expected-error @+1 {{must pass input 0 as the output that overwrites it}}
  exec.launch @k(%a) -> (%b) : (memref<4xf32>) -> memref<4xf32>
  return
}

// -----

exec.kernel @k [memref<4xf32>] -> [memref<4xf32>] overwrites [-1] alignment 4 {
^bb0(%x: tensor<4xf32>):
  %y = math.exp %x : tensor<4xf32>
  graph.yield %y : tensor<4xf32>
}
func.func @f(%bytes: memref<64xi8>) {
  %a = exec.view %bytes[0] : memref<64xi8> -> memref<4xf32>
  %b = exec.view %bytes[20] : memref<64xi8> -> memref<4xf32>
  // expected-error @+1 {{needs views aligned to 4 elements}}
  exec.launch @k(%a) -> (%b) : (memref<4xf32>) -> memref<4xf32>
  return
}

// -----

// expected-error @+1 {{cannot store output 0 over input 0}}
exec.kernel @k [memref<2x4xf32>] -> [memref<2x4xf32>] overwrites [0] alignment 1 {
^bb0(%x: tensor<2x4xf32>):
  %rows:2 = graph.split %x along 0 : tensor<2x4xf32> -> tensor<1x4xf32>, tensor<1x4xf32>
  %row = graph.reshape %rows#0 : tensor<1x4xf32> -> tensor<4xf32>
  %first = graph.broadcast %row [1] : tensor<4xf32> -> tensor<2x4xf32>
  %y = arith.subf %x, %first : tensor<2x4xf32>
  graph.yield %y : tensor<2x4xf32>
}

// -----

func.func @f(%m: memref<4x4xf32>) {
  // expected-error @+1 {{may be symmetric only for a batch of matmuls}}
  exec.gemm %m, %m -> %m {symmetric} : memref<4x4xf32>, memref<4x4xf32>, memref<4x4xf32>
  return
}

// -----

func.func @f(%m: memref<4xf32>) {
  // expected-error @+1 {{needs matrices}}
  exec.gemm %m, %m -> %m : memref<4xf32>, memref<4xf32>, memref<4xf32>
  return
}
