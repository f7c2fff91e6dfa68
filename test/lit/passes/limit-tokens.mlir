// RUN: lfc-opt %s --limit-tokens | FileCheck %s

graph.state @s other : tensor<4096xf32>
graph.state @passed activations : tensor<128xf32>

#tokens = #graph.extent<name = "tokens", size = 16>
!ids = tensor<1x16xi32>
!x = tensor<1x16x8xf32>
!w = tensor<8x8xf32>

// What another task has left follows the same extent, though this task comes first.
// CHECK-LABEL: @later
// CHECK:       math.exp {{.*}}<name = "tokens", size = 16>
// Only zeros may reach a sum over all the rows.
// CHECK:       %[[COUNT:.*]] = graph.input "extent"
// CHECK:       %[[FILLED:.*]] = arith.select
// CHECK-NOT:   graph.extent
// CHECK:       graph.reduce sum %[[FILLED]] [0, 1] :
func.func @later() {
  %x = graph.read @passed[0] : !x
  %y = math.exp %x : !x
  %sum = graph.reduce sum %y [0, 1] : !x -> tensor<8xf32>
  graph.write @s[0], %sum : tensor<8xf32>
  return
}

// A matmul has fewer rows, and a weight's gradient fewer terms. Integers are computed in full.
// CHECK-LABEL: @matmuls
// CHECK:       arith.addi %{{.*}}, %{{[0-9]+}} : tensor
// CHECK:       graph.embedding {{.*}}size = 16>
// CHECK:       graph.matmul {{.*}}size = 16>
// CHECK-NEXT:  graph.matmul {{.*}}size = 16>{{.*}}transpose_lhs
// CHECK-NOT:   arith.select
func.func @matmuls() {
  %ids = graph.input "tokens" {extent = #tokens} : !ids
  %twice = arith.addi %ids, %ids : !ids
  %w = graph.read @s[0] : !w
  %x = graph.embedding %w[%twice] : (!w, !ids) -> !x
  %y = graph.matmul %x, %w : (!x, !w) -> !x
  %dw = graph.matmul %y, %x {transpose_lhs} : (!x, !x) -> !w
  graph.write @s[64], %dw : !w
  graph.write @passed[0], %y : !x
  return
}

// A sum of several parts belongs to none of them.
// CHECK-LABEL: @sum_of_parts
// CHECK:       arith.addf %{{[0-9]+}}, %{{[0-9]+}} : tensor
// CHECK:       arith.addf %{{[0-9]+}}, %{{[0-9]+}} : tensor
func.func @sum_of_parts() {
  %x = graph.read @passed[0] : !x
  %p:4 = graph.split %x along 1 : !x -> tensor<1x4x8xf32>, tensor<1x4x8xf32>, tensor<1x4x8xf32>, tensor<1x4x8xf32>
  %two = arith.addf %p#0, %p#1 : tensor<1x4x8xf32>
  %three = arith.addf %two, %p#2 : tensor<1x4x8xf32>
  graph.write @s[0], %three : tensor<1x4x8xf32>
  return
}

// Chunks of rows each follow their part, and blocks of four tokens are filled up with zeros.
// CHECK-LABEL: @parts_and_blocks
// CHECK:       math.exp {{.*}}size = 12>
// CHECK:       math.exp {{.*}}size = 4, first = 12>
// CHECK:       arith.select {{.*}}size = 4, unit = 4>
// CHECK:       graph.batch_matmul {{.*}}size = 4, unit = 4>
func.func @parts_and_blocks() {
  %ids = graph.input "tokens" {extent = #tokens} : !ids
  %w = graph.read @s[0] : !w
  %x = graph.embedding %w[%ids] : (!w, !ids) -> !x
  %a, %b = graph.split %x along 1 : !x -> tensor<1x12x8xf32>, tensor<1x4x8xf32>
  %c = math.exp %a : tensor<1x12x8xf32>
  %d = math.exp %b : tensor<1x4x8xf32>
  %y = graph.concat %c, %d along 1 : tensor<1x12x8xf32>, tensor<1x4x8xf32> -> !x
  %blocks = graph.reshape %y : !x -> tensor<4x4x8xf32>
  %scores = graph.batch_matmul %blocks, %blocks {transpose_rhs} : (tensor<4x4x8xf32>, tensor<4x4x8xf32>) -> tensor<4x4x4xf32>
  graph.write @s[128], %scores : tensor<4x4x4xf32>
  return
}
