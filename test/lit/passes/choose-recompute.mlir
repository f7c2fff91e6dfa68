// RUN: lfc-opt %s --choose-recompute=mode=none | grep '"recompute"' | FileCheck %s --check-prefix=NONE --implicit-check-not=graph.matmul
// RUN: lfc-opt %s --choose-recompute=mode=selective | grep '"recompute"' | FileCheck %s --check-prefix=SELECTIVE --implicit-check-not=graph.matmul
// RUN: lfc-opt %s --choose-recompute=mode=full | grep '"recompute"' | FileCheck %s --check-prefix=FULL --implicit-check-not=graph.reduce --implicit-check-not=math.sqrt
// RUN: lfc-opt %s --choose-recompute=layers=full | grep '"recompute"' | FileCheck %s --check-prefix=FULL
// RUN: lfc-opt %s --choose-recompute="mode=full layers=none" | grep '"recompute"' | FileCheck %s --check-prefix=NONE --implicit-check-not=graph.matmul
// RUN: not lfc-opt %s --choose-recompute=mode=most 2>&1 | FileCheck %s --check-prefix=BAD

// NONE: math.tanh
// NONE: math.exp
// NONE: graph.grouped_matmul

// SELECTIVE: math.tanh
// SELECTIVE: graph.matmul {{.*}} -> tensor<2x8xf32>
// SELECTIVE: math.exp
// SELECTIVE: graph.grouped_matmul

// FULL: graph.matmul {{.*}} -> tensor<2x8xf32>
// FULL: math.exp
// FULL: graph.matmul {{.*}} -> tensor<2x4xf32>
// FULL: math.tanh

// BAD: mode is most, but must be none, selective or full

func.func @train(%x: tensor<2x4xf32>, %up: tensor<4x8xf32>, %down: tensor<8x4xf32>)
    -> (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x8xf32>, tensor<2xf32>) {
  %wide = graph.matmul %x, %up {graph.layer = 0} : (tensor<2x4xf32>, tensor<4x8xf32>) -> tensor<2x8xf32>
  %exp = math.exp %wide {graph.layer = 0} : tensor<2x8xf32>
  %statistic = graph.reduce sum %exp [1] {graph.layer = 0} : tensor<2x8xf32> -> tensor<2xf32>
  %narrow = graph.matmul %exp, %down {graph.layer = 0} : (tensor<2x8xf32>, tensor<8x4xf32>) -> tensor<2x4xf32>
  %tanh = math.tanh %narrow {graph.layer = 0} : tensor<2x4xf32>
  %passed_on = math.sqrt %tanh {graph.layer = 0} : tensor<2x4xf32>
  %next = arith.negf %passed_on {graph.layer = 1} : tensor<2x4xf32>

  %0 = arith.mulf %passed_on, %tanh {graph.layer = 0, graph.phase = "input_gradient"} : tensor<2x4xf32>
  %1 = arith.negf %exp {graph.layer = 0, graph.phase = "input_gradient"} : tensor<2x8xf32>
  %2 = arith.negf %statistic {graph.layer = 0, graph.phase = "input_gradient"} : tensor<2xf32>
  return %next, %0, %1, %2 : tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x8xf32>, tensor<2xf32>
}

// Even `none` repeats the second matmul of an expert's adapter.
func.func @adapter(%x: tensor<2x2xf32>, %b: tensor<1x2x32xf32>, %offsets: tensor<2xi32>) -> tensor<2x32xf32> {
  %change = graph.grouped_matmul %x, %b, %offsets {low_rank, graph.layer = 0} : (tensor<2x2xf32>, tensor<1x2x32xf32>, tensor<2xi32>) -> tensor<2x32xf32>
  %0 = arith.negf %change {graph.layer = 0, graph.phase = "input_gradient"} : tensor<2x32xf32>
  return %0 : tensor<2x32xf32>
}
