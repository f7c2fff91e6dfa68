// RUN: lfc-opt %s --group-parameters --add-initializer | FileCheck %s

graph.parameter @fused : tensor<8x4xf32> ["out", "in"] [
  #graph.segment<name = "ones", shape = [2, 4], mean = 1.0 : f32, deviation = 0.0 : f32>,
  #graph.segment<name = "table", shape = [5, 4], offset = 8, mean = 0.0 : f32, deviation = 0.5 : f32, zero_row = 3>]

func.func @train() {
  %w = graph.weight @fused : tensor<8x4xbf16>
  return
}

// Numbers are drawn by the named tensor, so fusing and padding do not change them.
// CHECK-LABEL: func.func @initialize
// CHECK-NEXT:  %[[ONES:.*]] = arith.constant dense<1.000000e+00> : tensor<2x4xf32>
// CHECK-NEXT:  graph.write @decayed.masters[0], %[[ONES]]
// CHECK:       %[[STATE:.*]] = graph.input "random" "init" at "table"
// CHECK:       graph.random %[[STATE]] : tensor<8xi32> -> tensor<5x4xf32>
// CHECK:       graph.random %[[STATE]] {draw = 1 : i64}
// CHECK:       arith.constant dense<3> : tensor<5x4xi32>
// CHECK:       %[[TABLE:.*]] = arith.select
// CHECK-NEXT:  graph.write @decayed.masters[8], %[[TABLE]]
// CHECK:       exec.entry "initialize" on 0
// CHECK-NEXT:  run @initialize[0]

// CHECK-LABEL: func.func @refresh
// CHECK-NEXT:  %[[MASTERS:.*]] = graph.read @decayed.masters[0]
// CHECK-NEXT:  %[[COPY:.*]] = arith.truncf %[[MASTERS]]
// CHECK-NEXT:  graph.write @decayed.compute[0], %[[COPY]]
