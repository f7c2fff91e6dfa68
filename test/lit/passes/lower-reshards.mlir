// RUN: lfc-opt %s --lower-reshards --verify-shardings | FileCheck %s --implicit-check-not="= dist."

dist.mesh ["pp", "a", "b"] [1, 2, 2]

// Neighbouring axes go in one collective.
// CHECK-LABEL: @scatter
// CHECK: = dist.collective reduce_scatter {{.*}} over ["a", "b"] of 4> {{.*}}dealt = 1
func.func @scatter() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[[], []] unreduced ["a", "b"]>]} dense<0.0> : tensor<8x8xf32>
  %y = dist.reshard %x {dist.shardings = [#dist.sharding<[[], ["a", "b"]]>]} : tensor<8x8xf32>
  return
}

// The sum is finished on as little as can be, and before anything grows.
// CHECK-LABEL: @shrink_first
// CHECK: = dist.collective all_reduce {{.*}} over ["b"]
// CHECK: = dist.collective all_gather {{.*}} over ["a"]
func.func @shrink_first() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[["a"], []] unreduced ["b"]>]} dense<0.0> : tensor<8x8xf32>
  %y = dist.reshard %x {dist.shardings = [#dist.sharding<[[], []]>]} : tensor<8x8xf32>
  return
}

// A part is taken before it is summed.
// CHECK-LABEL: @keep_first
// CHECK: = dist.keep {{.*}} along 0 over ["a"]
// CHECK: = dist.collective all_reduce {{.*}} over ["b"]
func.func @keep_first() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[[], []] unreduced ["b"]>]} dense<0.0> : tensor<8x8xf32>
  %y = dist.reshard %x {dist.shardings = [#dist.sharding<[["a"], []]>]} : tensor<8x8xf32>
  return
}

// The inner axis goes first, so that the outer one can move.
// CHECK-LABEL: @move
// CHECK: = dist.collective all_gather {{.*}} over ["b"]
// CHECK: = dist.collective all_to_all {{.*}} over ["a"]
func.func @move() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[["a", "b"], []]>]} dense<0.0> : tensor<8x8xf32>
  %y = dist.reshard %x {dist.shardings = [#dist.sharding<[[], ["a"]]>]} : tensor<8x8xf32>
  return
}

// One of two axes that trade places must make room.
// CHECK-LABEL: @swap
// CHECK: = dist.collective all_gather {{.*}} over ["a"]
// CHECK: = dist.collective all_to_all {{.*}} over ["b"]
// CHECK: = dist.keep {{.*}} along 1 over ["a"]
func.func @swap() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[["a"], ["b"]]>]} dense<0.0> : tensor<8x8xf32>
  %y = dist.reshard %x {dist.shardings = [#dist.sharding<[["b"], ["a"]]>]} : tensor<8x8xf32>
  return
}

// Copies can become a sum with no traffic.
// CHECK-LABEL: @unfinish
// CHECK: = dist.unreduce {{.*}} over ["b"]
func.func @unfinish() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[[], []] unreduced ["a"]>]} dense<0.0> : tensor<8x8xf32>
  %y = dist.reshard %x {dist.shardings = [#dist.sharding<[[], []] unreduced ["a", "b"]>]} : tensor<8x8xf32>
  return
}
