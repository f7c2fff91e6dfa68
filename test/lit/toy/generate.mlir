// RUN: %toy-opt %s --add-recurrent-state --expand-composites | FileCheck %s --implicit-check-not=toy.

// Both tasks share the mixer's state, which the plugin asks for through its interface.
// CHECK:     graph.state @recurrent.0 cache : tensor<16xf32>
// CHECK-NOT: graph.state

// CHECK-LABEL: func.func @prefill
// CHECK:       graph.read @recurrent.0[0] : tensor<2x8xf32>
// CHECK:       graph.write @recurrent.0[0]
// CHECK:       graph.batch_matmul {{.*}} (tensor<2x6x6xf32>, tensor<2x6x8xf32>)
func.func @prefill(%x: tensor<1x12x8xf32>)
    attributes {graph.batch = #graph.batch<sequence = 16, slots = 2, generates = true>} {
  %y = toy.running_sum %x : tensor<1x12x8xf32>
  graph.report "y", %y : tensor<1x12x8xf32>
  return
}

// CHECK-LABEL: func.func @decode
// CHECK:       graph.read @recurrent.0[0]
// CHECK:       graph.write @recurrent.0[0]
func.func @decode(%x: tensor<1x2x8xf32>)
    attributes {graph.batch = #graph.batch<sequence = 16, slots = 2, generates = true>} {
  %y = toy.running_sum %x : tensor<1x2x8xf32>
  graph.report "y", %y : tensor<1x2x8xf32>
  return
}
