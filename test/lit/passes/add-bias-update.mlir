// RUN: lfc-opt %s --cut-stages --group-parameters --accumulate-gradients --add-adamw --add-bias-update \
// RUN:   | FileCheck %s --implicit-check-not=exp_avg

graph.parameter @bias : tensor<4xf32> ["experts"] [#graph.segment<name = "bias", shape = [1, 4], mean = 0.0 : f32, deviation = 0.0 : f32>] {balancing_rate = 0.25 : f32}

func.func @train(%counts: tensor<4xf32>) {
  graph.accumulate @bias, %counts : tensor<4xf32>
  return
}

// Counts are no part of the gradient's norm, and a step that is not finite changes nothing.
// CHECK-LABEL: func.func @update
// CHECK-NOT:   @undecayed
// CHECK-LABEL: func.func @balance
// CHECK:       graph.read @grad_norm
// CHECK:       graph.read @undecayed.gradients[0] : tensor<4xf32>
// CHECK-DAG:   dense<2.500000e-01>
// CHECK-DAG:   dense<-2.500000e-01>
// CHECK:       %[[OLD:.*]] = graph.read @undecayed.masters[0]
// CHECK:       %[[NEW:.*]] = arith.select %{{.*}}, %{{.*}}, %[[OLD]]
// CHECK-NEXT:  graph.write @undecayed.masters[0], %[[NEW]]
