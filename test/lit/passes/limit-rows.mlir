// RUN: lfc-opt %s --fuse --limit-rows | FileCheck %s --implicit-check-not="limit ="

graph.state @s other : tensor<4096xf32>
graph.state @i other : tensor<64xi32>

!rows = tensor<16x8xf32>
!matrices = tensor<2x8x8xf32>
!offsets = tensor<3xi32>

// What follows a matmul row for row, a row's sum too, ends where the last group does.
// CHECK-LABEL: @after_a_matmul
// CHECK:       %[[PARTS:.*]]:2 = graph.split %{{.*}} along 0 : tensor<3xi32> -> tensor<2xi32>, tensor<1xi32>
// CHECK:       %[[COUNT:.*]] = graph.reshape %[[PARTS]]#1
// CHECK:       graph.fusion(%{{.*}}, %[[COUNT]]) {limit = 16 : i64}
func.func @after_a_matmul() {
  %x = graph.read @s[0] : !rows
  %w = graph.read @s[128] : !matrices
  %offsets = graph.read @i[0] : !offsets
  %y = graph.grouped_matmul %x, %w, %offsets {mean_rows = 4} : (!rows, !matrices, !offsets) -> !rows
  %z = math.exp %y : !rows
  %sums = graph.reduce sum %z [1] : !rows -> tensor<16xf32>
  graph.write @s[256], %z : !rows
  graph.write @s[512], %sums : tensor<16xf32>
  return
}

// So does what only a matmul reads, but not the ids of a gather.
// CHECK-LABEL: @before_a_matmul
// CHECK:       graph.fusion({{.*}}) : (tensor<4x4xi32>) -> tensor<4x4xi32>
// CHECK:       graph.fusion({{.*}}) {limit = 16 : i64}
func.func @before_a_matmul() {
  %x = graph.read @s[0] : !rows
  %halves = graph.read @i[16] : tensor<4x4xi32>
  %doubled = arith.addi %halves, %halves : tensor<4x4xi32>
  %ids = graph.reshape %doubled : tensor<4x4xi32> -> tensor<16xi32>
  %sorted = graph.embedding %x[%ids] : (!rows, tensor<16xi32>) -> !rows
  %offsets = graph.read @i[0] : !offsets
  %y = graph.grouped_matmul %x, %sorted, %offsets {mean_rows = 4, sums_rows} : (!rows, !rows, !offsets) -> !matrices
  graph.write @s[256], %y : !matrices
  return
}

// One result is undefined past the first offsets and unread past the second, which the other needs.
// The third is only saved.
// CHECK-LABEL: @two_offsets
// CHECK:       graph.fusion({{.*}}) {limit = 16 : i64} {{.*}} -> (tensor<16x8xf32>, tensor<16x8xf32>, tensor<16x8xf32>)
func.func @two_offsets() {
  %x = graph.read @s[0] : !rows
  %w = graph.read @s[128] : !matrices
  %first = graph.read @i[0] : !offsets
  %second = graph.read @i[4] : !offsets
  %a = graph.grouped_matmul %x, %w, %first {mean_rows = 4} : (!rows, !matrices, !offsets) -> !rows
  %b = graph.grouped_matmul %x, %w, %second {mean_rows = 4} : (!rows, !matrices, !offsets) -> !rows
  %y = arith.mulf %a, %x : !rows
  %z = arith.mulf %b, %x : !rows
  %saved = math.exp %x : !rows
  graph.write @s[256], %z : !rows
  graph.write @s[768], %saved : !rows
  %c = graph.grouped_matmul %y, %w, %second {mean_rows = 4} : (!rows, !matrices, !offsets) -> !rows
  graph.write @s[512], %c : !rows
  return
}

// Each of these needs all of its rows: a gather, a mask, and what follows a matmul that has all.
// CHECK-LABEL:   @whole
// CHECK-COUNT-3: graph.fusion
func.func @whole() {
  %x = graph.read @s[0] : !rows
  %w = graph.read @s[128] : !matrices
  %offsets = graph.read @i[0] : !offsets
  %ids = graph.read @i[16] : tensor<16xi32>
  %a = graph.grouped_matmul %x, %w, %offsets {mean_rows = 4} : (!rows, !matrices, !offsets) -> !rows
  %gathered = graph.embedding %a[%ids] : (!rows, tensor<16xi32>) -> !rows
  graph.write @s[256], %gathered : !rows
  %b = graph.grouped_matmul %x, %w, %offsets {mean_rows = 4} : (!rows, !matrices, !offsets) -> !rows
  %zeros = arith.constant dense<0.0> : !rows
  %counts = arith.cmpf olt, %x, %zeros : !rows
  %masked = arith.select %counts, %b, %zeros : tensor<16x8xi1>, !rows
  graph.write @s[512], %masked : !rows
  %c = graph.grouped_matmul %x, %w, %offsets : (!rows, !matrices, !offsets) -> !rows
  %z = math.exp %c : !rows
  graph.write @s[768], %z : !rows
  return
}

// CHECK-LABEL: @in_a_repeat
// CHECK:       dist.repeat
// CHECK:       graph.fusion({{.*}}) {limit = 16 : i64}
func.func @in_a_repeat() {
  %x = graph.read @s[0] : !rows
  %sums = graph.read @s[128] : !matrices
  %offsets = graph.read @i[0] : !offsets
  %routes = graph.read @i[16] : tensor<2x5xi32>
  %total = dist.repeat %routes (%x, %offsets) carrying (%sums) : (tensor<2x5xi32>, !rows, !offsets, !matrices) -> !matrices {
  ^bb0(%table: tensor<2x5xi32>, %rows: !rows, %groups: !offsets, %before: !matrices, %round: tensor<i32>):
    %y = graph.fusion(%rows) : (!rows) -> !rows {
    ^bb0(%a: !rows):
      %z = math.exp %a : !rows
      graph.yield %z : !rows
    }
    %after = graph.grouped_matmul %y, %rows, %groups, %before {mean_rows = 4, sums_rows} : (!rows, !rows, !offsets, !matrices) -> !matrices
    graph.yield %after : !matrices
  }
  graph.write @s[128], %total : !matrices
  return
}
