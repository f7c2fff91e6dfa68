// RUN: lfc-opt %s --insert-copies | FileCheck %s --implicit-check-not=graph.copy --implicit-check-not=graph.boundary

graph.state @s other : tensor<64xf32>

// CHECK-LABEL: @views_and_computed_values_need_none
func.func @views_and_computed_values_need_none() {
  %x = graph.read @s[0] : tensor<4x8xf32>
  %halves:2 = graph.split %x along 1 : tensor<4x8xf32> -> tensor<4x4xf32>, tensor<4x4xf32>
  %y = graph.matmul %halves#0, %halves#1 : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %z = graph.boundary %y ["batch", "hidden"] : tensor<4x4xf32>
  graph.write @s[32], %z : tensor<4x4xf32>
  return
}

// CHECK-LABEL: @a_literal_is_not_in_memory
// CHECK:       %[[COPY:.*]] = graph.copy %cst
// CHECK-NEXT:  graph.matmul %[[COPY]],
func.func @a_literal_is_not_in_memory() {
  %ones = arith.constant dense<1.0> : tensor<4x4xf32>
  %x = graph.read @s[0] : tensor<4x4xf32>
  %y = graph.matmul %ones, %x : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}

// CHECK-LABEL: @one_value_in_two_places
// CHECK:       %[[Y:.*]] = math.exp
// CHECK-NEXT:  %[[COPY:.*]] = graph.copy %[[Y]]
// CHECK-NEXT:  graph.concat %[[Y]], %[[COPY]]
func.func @one_value_in_two_places() {
  %x = graph.read @s[0] : tensor<4xf32>
  %y = math.exp %x : tensor<4xf32>
  %both = graph.concat %y, %y along 0 : tensor<4xf32>, tensor<4xf32> -> tensor<8xf32>
  return
}

// CHECK-LABEL: @an_init_that_is_still_needed
// CHECK:       %[[COPY:.*]] = graph.copy
// CHECK-NEXT:  graph.matmul {{.*}} init %[[COPY]]
func.func @an_init_that_is_still_needed() {
  %x = graph.read @s[0] : tensor<4x4xf32>
  %y = math.exp %x : tensor<4x4xf32>
  %z = graph.matmul %y, %x init %y : (tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}

// A collective takes no gaps between rows, coming or going.
// CHECK-LABEL: @dense_memory
// CHECK:       %[[COPY:.*]] = graph.copy
// CHECK-NEXT:  %[[ALL:.*]] = dist.collective {{.*}} %[[COPY]]
// CHECK:       graph.copy %[[ALL]]
func.func @dense_memory() {
  %x = graph.read @s[0] : tensor<2x8xf32>
  %halves:2 = graph.split %x along 1 : tensor<2x8xf32> -> tensor<2x4xf32>, tensor<2x4xf32>
  %all = dist.collective all_gather on #dist.channel<"activations" over ["tp"] of 2> %halves#0 : tensor<2x4xf32> -> tensor<4x4xf32>
  %other = math.exp %all : tensor<4x4xf32>
  %both = graph.concat %all, %other along 1 : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x8xf32>
  return
}

// CHECK-LABEL: @rows_that_would_straddle_a_gap
// CHECK:       %[[HEADS:.*]] = graph.reshape
// CHECK:       graph.copy %[[HEADS]]
func.func @rows_that_would_straddle_a_gap() {
  %x = graph.read @s[0] : tensor<2x8xf32>
  %y = math.exp %x : tensor<2x8xf32>
  %heads = graph.reshape %y : tensor<2x8xf32> -> tensor<2x2x4xf32>
  %z = graph.read @s[16] : tensor<2x2x4xf32>
  %other = math.exp %z : tensor<2x2x4xf32>
  %both = graph.concat %heads, %other along 2 : tensor<2x2x4xf32>, tensor<2x2x4xf32> -> tensor<2x2x8xf32>
  return
}

graph.state @earlier activations : tensor<16xf32>
graph.state @elsewhere gradients : tensor<16xf32>

// A sum cannot be made over a state that it does not go back to.
// CHECK-LABEL: @summed_over_another_state
// CHECK:       %[[COPY:.*]] = graph.copy
// CHECK-NEXT:  %[[SUM:.*]] = graph.matmul {{.*}} init %[[COPY]]
// CHECK-NEXT:  graph.write @elsewhere[0], %[[SUM]]
func.func @summed_over_another_state(%x: tensor<4x4xf32>) {
  %first = graph.read @earlier[0] : tensor<4x4xf32>
  %sum = graph.matmul %x, %x init %first : (tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  graph.write @elsewhere[0], %sum : tensor<4x4xf32>
  return
}

// No strides lead along one column of a matrix, taken as a row.
// CHECK-LABEL: @column_as_a_row
// CHECK:       %[[COPY:.*]] = graph.copy
// CHECK-NEXT:  graph.matmul %[[COPY]]
func.func @column_as_a_row(%x: tensor<4x4xf32>) {
  %parts:2 = graph.split %x along 1 : tensor<4x4xf32> -> tensor<4x3xf32>, tensor<4x1xf32>
  %row = graph.reshape %parts#1 : tensor<4x1xf32> -> tensor<1x4xf32>
  %y = graph.matmul %row, %x : (tensor<1x4xf32>, tensor<4x4xf32>) -> tensor<1x4xf32>
  graph.write @elsewhere[0], %y : tensor<1x4xf32>
  return
}

// A cache that has been read is changed where it lies, but not one that is still to be read.
// CHECK-LABEL: @last_reader
// CHECK-NOT:   graph.copy
// CHECK:       graph.write @earlier
// CHECK:       graph.copy
// CHECK-NEXT:  graph.scatter
func.func @last_reader(%ids: tensor<2xi32>) {
  %old = graph.read @earlier[0] : tensor<4x4xf32>
  %rows = graph.embedding %old[%ids] : (tensor<4x4xf32>, tensor<2xi32>) -> tensor<2x4xf32>
  %new = graph.scatter %old[%ids], %rows : (tensor<4x4xf32>, tensor<2xi32>, tensor<2x4xf32>) -> tensor<4x4xf32>
  graph.write @earlier[0], %new : tensor<4x4xf32>
  %other = graph.read @elsewhere[0] : tensor<4x4xf32>
  %changed = graph.scatter %other[%ids], %rows : (tensor<4x4xf32>, tensor<2xi32>, tensor<2x4xf32>) -> tensor<4x4xf32>
  %sum = arith.addf %changed, %other : tensor<4x4xf32>
  graph.write @elsewhere[0], %sum : tensor<4x4xf32>
  return
}
