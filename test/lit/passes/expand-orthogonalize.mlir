// RUN: lfc-opt %s --expand-orthogonalize="bf16 steps=1 scale=spectral" | FileCheck %s
// RUN: lfc-opt %s --expand-orthogonalize | FileCheck %s --check-prefix=GRAM
// RUN: lfc-opt %s --expand-orthogonalize | grep -v symmetric | FileCheck %s --check-prefix=WHOLE

// Three matmuls a step, with the additions inside them, and the scale of 4 in the last. A tall
// matrix is not transposed.
// CHECK:      %[[X:.*]] = arith.truncf {{.*}} to tensor<6x16x4xbf16>
// CHECK-NEXT: %[[G:.*]] = graph.batch_matmul %[[X]], %[[X]] {symmetric, transpose_lhs} : {{.*}} -> tensor<6x4x4xbf16>
// CHECK-NEXT: %[[H:.*]] = graph.batch_matmul %[[G]], %[[G]] plus %[[G]] {addend_scale = -4.775{{.*}}, scale = 2.0315{{.*}}, symmetric}
// CHECK-NEXT: %[[Y:.*]] = graph.batch_matmul %[[X]], %[[H]] plus %[[X]] {addend_scale = 1.3778{{.*}}, scale = 4.0{{[^,]*}} : f32}
// CHECK-NEXT: %[[RESULT:.*]] = graph.reshape %[[Y]]
// CHECK-NEXT: return %[[RESULT]]

// In f32, five steps on an oblong matrix multiply it twice, and not five times.
// GRAM-COUNT-2: graph.batch_matmul {{.*}} -> tensor<6x16x4xf32>
// GRAM-NOT:     graph.batch_matmul

// All other matmuls are symmetric.
// WHOLE-NOT: graph.batch_matmul {{.*}} -> tensor<6x4x4xf32>
func.func @tall(%m: tensor<2x3x16x4xf32>) -> tensor<2x3x16x4xbf16> {
  %0 = graph.orthogonalize %m : tensor<2x3x16x4xf32>
  %1 = arith.truncf %0 : tensor<2x3x16x4xf32> to tensor<2x3x16x4xbf16>
  return %1 : tensor<2x3x16x4xbf16>
}
