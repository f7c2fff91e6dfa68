// RUN: lfc-opt %s --hide-exchanges | FileCheck %s

!rows = tensor<4x4xf32>
!routes = tensor<2x3xi32>
#experts = #dist.channel<"experts" over ["dp"] of 2>

// A shared expert's two matmuls hide the way out and the way back.
// CHECK-LABEL: func @forward
// CHECK-NEXT: dist.exchange to_experts
// CHECK-NEXT: graph.matmul %arg0, %arg0
// CHECK-NEXT: graph.matmul {{.*}} {exact}
// CHECK-NEXT: dist.exchange from_experts
// CHECK-NEXT: math.exp
// CHECK-NEXT: graph.matmul
// CHECK-NEXT: graph.matmul {{.*}} {exact}
func.func @forward(%x: !rows, %routes: !routes) {
  %sent = dist.exchange to_experts on #experts %x by %routes : (!rows, !routes) -> !rows
  %routed = graph.matmul %sent, %x {exact} : (!rows, !rows) -> !rows
  %back = dist.exchange from_experts on #experts %routed by %routes : (!rows, !routes) -> !rows
  %used = graph.matmul %back, %x {exact} : (!rows, !rows) -> !rows
  %up = graph.matmul %x, %x : (!rows, !rows) -> !rows
  %active = math.exp %up : !rows
  %down = graph.matmul %active, %x : (!rows, !rows) -> !rows
  return
}

// With nothing free after it, an earlier matmul is put off, but none from another block.
// CHECK-LABEL: func @backward
// CHECK-NEXT: graph.matmul
// CHECK-NEXT: graph.boundary
// CHECK-NEXT: dist.exchange to_experts
// CHECK-NEXT: graph.matmul
// CHECK-NEXT: math.exp
// CHECK-NEXT: graph.matmul {{.*}} {exact}
// CHECK-NEXT: dist.exchange from_experts
// CHECK-NEXT: return
func.func @backward(%x: !rows, %routes: !routes) {
  %earlier = graph.matmul %x, %x : (!rows, !rows) -> !rows
  %g = graph.boundary %x ["batch", "hidden"] : !rows
  %shared = graph.matmul %g, %x : (!rows, !rows) -> !rows
  %active = math.exp %shared : !rows
  %sent = dist.exchange to_experts on #experts %g by %routes : (!rows, !routes) -> !rows
  %routed = graph.matmul %sent, %x {exact} : (!rows, !rows) -> !rows
  %back = dist.exchange from_experts on #experts %routed by %routes : (!rows, !routes) -> !rows
  return
}
