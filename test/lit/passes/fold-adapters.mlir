// RUN: lfc-opt %s --freeze-model --apply-lora='rank=2 targets=q,v,o' --merge-projections --differentiate --fold-adapters | FileCheck %s --implicit-check-not=arith.addf
// RUN: lfc-opt %s --freeze-model --apply-lora='rank=2 targets=q,v,o' --merge-projections --differentiate --fold-adapters=joins | FileCheck %s --check-prefix=JOINED

graph.parameter @attn.q.weight : tensor<6x4xf32> ["heads", "hidden"] [#graph.segment<name = "attn.q.weight", shape = [6, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @attn.k.weight : tensor<6x4xf32> ["heads", "hidden"] [#graph.segment<name = "attn.k.weight", shape = [6, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @attn.v.weight : tensor<6x4xf32> ["heads", "hidden"] [#graph.segment<name = "attn.v.weight", shape = [6, 4], mean = 0.0 : f32, deviation = 0.02 : f32>]
graph.parameter @attn.o.weight : tensor<3x6xf32> ["hidden", "heads"] [#graph.segment<name = "attn.o.weight", shape = [3, 6], mean = 0.0 : f32, deviation = 0.02 : f32>]

!x = tensor<1x5x4xf32>
!h = tensor<1x5x6xf32>

// The merged matmul starts from two changes, with zeros for the keys between them.
// CHECK-LABEL: @train
// CHECK-DAG:   %[[ZEROS:.*]] = arith.constant dense<0.0{{.*}}> : tensor<1x5x6xf32>
// CHECK:       %[[START:.*]] = graph.concat %{{.*}}, %[[ZEROS]], %{{.*}} along 2
// CHECK:       graph.matmul %arg0, %{{.*}} init %[[START]] {{.*}} -> tensor<1x5x18xf32>
// CHECK:       graph.matmul {{.*}} init {{.*}} -> tensor<1x5x3xf32>

// Joined, they are one matmul of twice the rank, whose weight has zeros for the keys.
// JOINED-DAG: %[[ZEROS:.*]] = arith.constant dense<0.0{{.*}}> : tensor<6x4xf32>
// JOINED:     %[[WEIGHT:.*]] = graph.concat %{{.*}}, %[[ZEROS]], %{{.*}} along 0 {{.*}} -> tensor<18x4xf32>
// JOINED:     %[[START:.*]] = graph.matmul %{{.*}}, %[[WEIGHT]] {{.*}} -> tensor<1x5x18xf32>
// JOINED:     graph.matmul %arg0, %{{.*}} init %[[START]] {{.*}} -> tensor<1x5x18xf32>

// So does the one that gives an input's gradient.
// CHECK:       graph.matmul {{.*}} init {{.*}}input_gradient{{.*}} -> tensor<1x5x6xf32>
func.func @train(%x: !x) {
  %wq = graph.weight @attn.q.weight : tensor<6x4xf32>
  %wk = graph.weight @attn.k.weight : tensor<6x4xf32>
  %wv = graph.weight @attn.v.weight : tensor<6x4xf32>
  %wo = graph.weight @attn.o.weight : tensor<3x6xf32>
  %q = graph.matmul %x, %wq {transpose_rhs} : (!x, tensor<6x4xf32>) -> !h
  %k = graph.matmul %x, %wk {transpose_rhs} : (!x, tensor<6x4xf32>) -> !h
  %v = graph.matmul %x, %wv {transpose_rhs} : (!x, tensor<6x4xf32>) -> !h
  %qk = arith.mulf %q, %k : !h
  %qkv = arith.mulf %qk, %v : !h
  %y = graph.matmul %qkv, %wo {transpose_rhs} : (!h, tensor<3x6xf32>) -> tensor<1x5x3xf32>
  %squares = math.exp %y : tensor<1x5x3xf32>
  %loss = graph.reduce sum %squares [0, 1, 2] : tensor<1x5x3xf32> -> tensor<f32>
  graph.minimize %loss : tensor<f32>
  return
}
