// RUN: lfc-opt %s --pair-tasks | FileCheck %s --implicit-check-not=paired --implicit-check-not='@backward('
// RUN: lfc-opt %s --pair-tasks --overlap-collectives | FileCheck %s --check-prefix=HIDDEN

!bytes = memref<64xi8>
!m = memref<4x4xf32>
!routes = memref<2x3xi32>
#experts = #dist.channel<"experts" over ["ep"] of 2>

// CHECK:      exec.buffer @tokens other 64 input "tokens" {batched}
// CHECK-NEXT: exec.buffer @tokens.second other 64 input "tokens" {batched, second}
exec.buffer @tokens other 64 input "tokens" {batched}
exec.buffer @weights weights 64
exec.buffer @saved activations 64 {copies = 3}
exec.buffer @offsets activations 64 {copies = 3}
exec.buffer @total other 64

// The backward task has nothing before its first exchange, so it begins. Its two exchanges in a row
// start together, and its further rounds stay whole.
// CHECK-LABEL: func.func @"forward+backward"()
// CHECK-SAME:  dist.lead = -2 : i64, dist.parts = "F", dist.second_parts = "I", dist.second_stage = 3 : i64, dist.stage = 0
// CHECK-DAG:   exec.address @tokens :
// CHECK-DAG:   exec.address @weights :
// CHECK-DAG:   exec.address @saved :
// CHECK:       exec.address @tokens.second :
// CHECK-NOT:   exec.address @weights
// CHECK:       exec.address @saved {second}

// HIDDEN-LABEL: func.func @"forward+backward"()
// HIDDEN:      %[[NARROW:.*]] = exec.start to_experts
// HIDDEN-NEXT: %[[GRADIENTS:.*]] = exec.start to_experts
// HIDDEN-NEXT: test.name = "attention"
// HIDDEN-NEXT: %[[ROWS:.*]] = exec.start to_experts
// HIDDEN-NEXT: exec.wait %[[NARROW]]
// HIDDEN-NEXT: exec.wait %[[GRADIENTS]]
// HIDDEN-NEXT: test.name = "experts' gradient"
// HIDDEN-NEXT: %[[GRADIENTS_BACK:.*]] = exec.start from_experts
// HIDDEN-NEXT: exec.wait %[[ROWS]]
// HIDDEN-NEXT: test.name = "experts"
// HIDDEN-NEXT: %[[ROWS_BACK:.*]] = exec.start from_experts
// HIDDEN-NEXT: exec.wait %[[GRADIENTS_BACK]]
// HIDDEN-NEXT: exec.repeat
// HIDDEN-NEXT:   exec.start
// HIDDEN-NEXT:   exec.wait
// HIDDEN-NEXT: }
// HIDDEN-NEXT: test.name = "attention's gradient"
// HIDDEN-NEXT: exec.wait %[[ROWS_BACK]]
// HIDDEN-NEXT: test.name = "sets the total"
// HIDDEN-NEXT: test.name = "adds to the total"

// CHECK-LABEL: func.func @forward()
func.func @forward() attributes {dist.stage = 0, dist.parts = "F"} {
  %tokens_bytes = exec.address @tokens : !bytes
  %tokens = exec.view %tokens_bytes[0] : !bytes -> !m
  %weights_bytes = exec.address @weights : !bytes
  %weights = exec.view %weights_bytes[0] : !bytes -> !m
  %saved_bytes = exec.address @saved : !bytes
  %saved = exec.view %saved_bytes[0] : !bytes -> !m
  %total_bytes = exec.address @total : !bytes
  %total = exec.view %total_bytes[0] : !bytes -> !m
  %routes_bytes = exec.address @offsets : !bytes
  %routes = exec.view %routes_bytes[0] : !bytes -> !routes
  %a_bytes = exec.alloc activations : !bytes
  %a = exec.view %a_bytes[0] : !bytes -> !m
  %b_bytes = exec.alloc activations : !bytes
  %b = exec.view %b_bytes[0] : !bytes -> !m
  %c_bytes = exec.alloc activations : !bytes
  %c = exec.view %c_bytes[0] : !bytes -> !m
  exec.gemm %tokens, %weights -> %saved {test.name = "attention"} : !m, !m, !m
  %sent = exec.start to_experts on #experts %saved -> %a by %routes : !m, !m, !routes
  exec.wait %sent
  exec.gemm %a, %weights -> %b {test.name = "experts"} : !m, !m, !m
  %back = exec.start from_experts on #experts %b -> %c by %routes : !m, !m, !routes
  exec.wait %back
  exec.gemm %c, %weights -> %total {test.name = "sets the total"} : !m, !m, !m
  return
}

func.func @backward() attributes {dist.stage = 3, dist.parts = "I"} {
  %tokens_bytes = exec.address @tokens : !bytes
  %tokens = exec.view %tokens_bytes[0] : !bytes -> !m
  %weights_bytes = exec.address @weights : !bytes
  %weights = exec.view %weights_bytes[0] : !bytes -> !m
  %saved_bytes = exec.address @saved : !bytes
  %saved = exec.view %saved_bytes[0] : !bytes -> !m
  %total_bytes = exec.address @total : !bytes
  %total = exec.view %total_bytes[0] : !bytes -> !m
  %routes_bytes = exec.address @offsets : !bytes
  %routes = exec.view %routes_bytes[0] : !bytes -> !routes
  %a_bytes = exec.alloc activations : !bytes
  %a = exec.view %a_bytes[0] : !bytes -> !m
  %b_bytes = exec.alloc activations : !bytes
  %b = exec.view %b_bytes[0] : !bytes -> !m
  %c_bytes = exec.alloc activations : !bytes
  %c = exec.view %c_bytes[0] : !bytes -> !m
  %round_bytes = exec.alloc other : !bytes
  %round = exec.view %round_bytes[0] : !bytes -> memref<i32>
  %narrow = exec.start to_experts on #experts %tokens -> %c by %routes : !m, !m, !routes
  exec.wait %narrow
  %sent = exec.start to_experts on #experts %saved -> %a by %routes : !m, !m, !routes
  exec.wait %sent
  exec.gemm %a, %c -> %b {test.name = "experts' gradient"} : !m, !m, !m
  %back = exec.start from_experts on #experts %b -> %c by %routes : !m, !m, !routes
  exec.wait %back
  exec.repeat %routes, %round : !routes, memref<i32> {
    %again = exec.start from_experts on #experts %b -> %c by %routes : !m, !m, !routes
    exec.wait %again
  }
  exec.gemm %c, %weights -> %a {test.name = "attention's gradient"} : !m, !m, !m
  exec.gemm %a, %weights -> %total {accumulate, test.name = "adds to the total"} : !m, !m, !m
  return
}

func.func @dense() attributes {dist.stage = 1, dist.parts = "F"} {
  return
}

// CHECK-LABEL: exec.entry
// CHECK-NEXT:  run @forward[1]
// CHECK-NEXT:  run @"forward+backward"[2]
// CHECK-NEXT:  run @"forward+backward"[3]
// CHECK-NEXT:  run @dense[1]
// CHECK-NEXT:  run @dense[0]
exec.entry "train" on 0 {
  exec.step run @forward[1]
  exec.step run @forward[2] {paired}
  exec.step run @backward[0]
  exec.step run @forward[3] {paired}
  exec.step run @backward[1]
  exec.step run @dense[1] {paired}
  exec.step run @dense[0]
}
