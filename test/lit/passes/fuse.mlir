// RUN: lfc-opt %s --fuse | FileCheck %s --implicit-check-not=graph.fusion

graph.state @s other : tensor<4096xf32>

// Rows and columns are reduced in one read, and only what is used outside is stored.
// CHECK-LABEL: @both_reductions
// CHECK:       graph.fusion(%{{[0-9]+}}) : (tensor<8x16xf32>) -> (tensor<8x16xf32>, tensor<2x16xf32>)
// CHECK:       graph.fusion({{.*}}) : (tensor<2x16xf32>) -> tensor<16xf32>
func.func @both_reductions() {
  %x = graph.read @s[0] : tensor<8x16xf32>
  %squares = arith.mulf %x, %x : tensor<8x16xf32>
  %sum = graph.reduce sum %squares [1] : tensor<8x16xf32> -> tensor<8xf32>
  %scale = math.rsqrt %sum : tensor<8xf32>
  %scales = graph.broadcast %scale [0] : tensor<8xf32> -> tensor<8x16xf32>
  %y = arith.mulf %x, %scales : tensor<8x16xf32>
  graph.write @s[128], %y : tensor<8x16xf32>
  %strips = graph.strip_sum %x : tensor<8x16xf32> -> tensor<2x16xf32>
  %columns = graph.reduce sum %strips [0] : tensor<2x16xf32> -> tensor<16xf32>
  graph.write @s[256], %columns : tensor<16xf32>
  return
}

// A row's sum that is read down the columns belongs to another worker.
// CHECK-LABEL:   @read_across_rows
// CHECK-COUNT-2: graph.fusion
func.func @read_across_rows() {
  %x = graph.read @s[0] : tensor<8x8xf32>
  %sum = graph.reduce sum %x [1] : tensor<8x8xf32> -> tensor<8xf32>
  %sums = graph.broadcast %sum [1] : tensor<8xf32> -> tensor<8x8xf32>
  %y = arith.mulf %x, %sums : tensor<8x8xf32>
  graph.write @s[64], %y : tensor<8x8xf32>
  return
}

// The first and the last op share a domain, but the reshaped value must be made between them.
// CHECK-LABEL:   @detour
// CHECK-COUNT-3: graph.fusion
func.func @detour() {
  %x = graph.read @s[0] : tensor<4x4xf32>
  %a = math.exp %x : tensor<4x4xf32>
  %flat = graph.reshape %a : tensor<4x4xf32> -> tensor<16xf32>
  %b = math.log %flat : tensor<16xf32>
  %square = graph.reshape %b : tensor<16xf32> -> tensor<4x4xf32>
  %c = arith.addf %a, %square : tensor<4x4xf32>
  graph.write @s[16], %c : tensor<4x4xf32>
  return
}

// Index maps go inside, and the concatenation stays outside.
// CHECK-LABEL: @rotation
// CHECK:       %[[PARTS:.*]]:2 = graph.fusion(%{{[0-9]+}}) : (tensor<4x8xf32>)
// CHECK:         graph.split
// CHECK:       graph.concat %[[PARTS]]#0, %[[PARTS]]#1
func.func @rotation() {
  %x = graph.read @s[0] : tensor<4x8xf32>
  %halves:2 = graph.split %x along 1 : tensor<4x8xf32> -> tensor<4x4xf32>, tensor<4x4xf32>
  %a = arith.subf %halves#0, %halves#1 : tensor<4x4xf32>
  %b = arith.addf %halves#0, %halves#1 : tensor<4x4xf32>
  %y = graph.concat %a, %b along 1 : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x8xf32>
  graph.write @s[32], %y : tensor<4x8xf32>
  return
}

// CHECK-LABEL: @a_run_of_rows_is_a_view
// CHECK:       %[[RUNS:.*]]:2 = graph.split
// CHECK:       graph.fusion(%[[RUNS]]#1)
func.func @a_run_of_rows_is_a_view() {
  %x = graph.read @s[0] : tensor<4x8xf32>
  %runs:2 = graph.split %x along 0 : tensor<4x8xf32> -> tensor<2x8xf32>, tensor<2x8xf32>
  %y = math.exp %runs#1 : tensor<2x8xf32>
  graph.write @s[32], %y : tensor<2x8xf32>
  return
}

// Pairs are stored by the sweep that computes them, and read from memory.
// CHECK-LABEL: @interleaving
// CHECK:       graph.fusion({{.*}}) : (tensor<8x2xf32>) -> tensor<8x2xf32>
// CHECK:       graph.concat
// CHECK-NEXT:  graph.yield
// CHECK:       graph.fusion
func.func @interleaving() {
  %x = graph.read @s[0] : tensor<8x2xf32>
  %parts:2 = graph.split %x along 1 : tensor<8x2xf32> -> tensor<8x1xf32>, tensor<8x1xf32>
  %sum = arith.addf %parts#0, %parts#1 : tensor<8x1xf32>
  %product = arith.mulf %parts#0, %parts#1 : tensor<8x1xf32>
  %pairs = graph.concat %sum, %product along 1 : tensor<8x1xf32>, tensor<8x1xf32> -> tensor<8x2xf32>
  %y = math.exp %pairs : tensor<8x2xf32>
  graph.write @s[16], %y : tensor<8x2xf32>
  return
}

// One tensor's scale does not wait for another's amax.
// CHECK-LABEL: @scales_stay_apart
// CHECK-COUNT-2: graph.fusion({{.*}}) : (tensor<8xf32>) -> tensor<f32>
func.func @scales_stay_apart() {
  %x = graph.read @s[0] : tensor<8xf32>
  %y = graph.read @s[8] : tensor<8xf32>
  %first = graph.reduce max %x [0] : tensor<8xf32> -> tensor<f32>
  %second = graph.reduce max %y [0] : tensor<8xf32> -> tensor<f32>
  graph.write @s[16], %first : tensor<f32>
  graph.write @s[17], %second : tensor<f32>
  return
}

// What reads a fence is in another kernel than what wrote it.
// CHECK-LABEL: @fence
// CHECK:       graph.fusion
// CHECK:       graph.copy {{.*}} {fence}
// CHECK-NEXT:  graph.yield
// CHECK:       graph.fusion
// CHECK:       graph.reduce max
func.func @fence() {
  %x = graph.read @s[0] : tensor<2x8xf32>
  %y = math.exp %x : tensor<2x8xf32>
  %kept = graph.copy %y {fence} : tensor<2x8xf32>
  %most = graph.reduce max %kept [1] : tensor<2x8xf32> -> tensor<2xf32>
  graph.write @s[16], %most : tensor<2xf32>
  return
}
