// RUN: lfc-opt %s --narrow-across-scans | FileCheck %s

!narrow = tensor<1x4x1x8xbf16>
!wide = tensor<1x4x1x8xf32>
!decays = tensor<1x4x1xf32>

// The gate's gradient is rounded first. The exponential is made again from the saved input, and the
// rounded value is kept.
// CHECK-LABEL: @bf16
// CHECK:       %[[VALUE:.*]] = arith.truncf
// CHECK-NEXT:  %[[GATE:.*]] = arith.mulf
// CHECK-NEXT:  %[[ROUNDED:.*]] = arith.truncf %[[GATE]]
// CHECK-NEXT:  graph.scan_grad
// CHECK-NEXT:  %[[INPUT:.*]] = arith.extf %arg0
// CHECK-NEXT:  %[[AGAIN:.*]] = math.exp %[[INPUT]]
// CHECK-NEXT:  %[[SLOPE:.*]] = arith.addf %[[AGAIN]], %[[AGAIN]]
// CHECK-NEXT:  return %{{.*}}, %[[ROUNDED]], %[[VALUE]], %[[SLOPE]]
func.func @bf16(%x: !narrow, %a: !decays, %z: !wide) -> (!narrow, !narrow, !narrow, !wide) {
  %input = arith.extf %x {graph.phase = "recompute"} : !narrow to !wide
  %active = math.exp %input {graph.phase = "recompute"} : !wide
  %v = arith.truncf %active {graph.phase = "recompute"} : !wide to !narrow
  %gate = arith.mulf %z, %z : !wide
  %d:4 = graph.scan_grad %v, %v, %v, %a, %x {chunk = 4}
      : (!narrow, !narrow, !narrow, !decays, !narrow) -> (!narrow, !narrow, !narrow, !decays)
  %rounded = arith.truncf %gate : !wide to !narrow
  %slope = arith.addf %active, %active : !wide
  return %d#0, %rounded, %v, %slope : !narrow, !narrow, !narrow, !wide
}

// In f32 the input is no narrower than what is made of it.
// CHECK-LABEL: @f32
// CHECK:       graph.scan_grad
// CHECK-NEXT:  return
func.func @f32(%x: !wide, %a: !decays) -> (!wide, !wide) {
  %v = math.exp %x {graph.phase = "recompute"} : !wide
  %d:4 = graph.scan_grad %v, %v, %v, %a, %x {chunk = 4}
      : (!wide, !wide, !wide, !decays, !wide) -> (!wide, !wide, !wide, !decays)
  return %d#0, %v : !wide, !wide
}
