// RUN: lfc-opt %s --verify-shardings --split-input-file --verify-diagnostics

dist.mesh ["pp", "tp"] [1, 2] {layout = {heads = ["tp"]}}
func.func @sound() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[[], ["tp"]]>]} dense<1.0> : tensor<8x8xf32>
  %y = graph.matmul %x, %x {transpose_rhs, dist.shardings = [#dist.sharding<[[], []] unreduced ["tp"]>]} : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  %z = dist.collective all_reduce on #dist.channel<"activations" over ["tp"] of 2> %y {dist.shardings = [#dist.sharding<[[], []]>]} : tensor<8x8xf32> -> tensor<8x8xf32>
  %e = math.exp %z {dist.shardings = [#dist.sharding<[[], []]>]} : tensor<8x8xf32>
  return
}

// -----

dist.mesh ["pp", "tp"] [1, 2] {layout = {heads = ["tp"]}}
func.func @a_missing_reduction() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[[], ["tp"]]>]} dense<1.0> : tensor<8x8xf32>
  %y = graph.matmul %x, %x {transpose_rhs, dist.shardings = [#dist.sharding<[[], []] unreduced ["tp"]>]} : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  // expected-error @+1 {{loses a sum: a value that is unfinished over ["tp"] is taken as finished}}
  %e = math.exp %y {dist.shardings = [#dist.sharding<[[], []]>]} : tensor<8x8xf32>
  return
}

// -----

dist.mesh ["pp", "tp"] [1, 2] {layout = {heads = ["tp"]}}
func.func @a_sum_that_is_not_declared() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[[], ["tp"]]>]} dense<1.0> : tensor<8x8xf32>
  // expected-error @+1 {{loses a sum}}
  %y = graph.matmul %x, %x {transpose_rhs, dist.shardings = [#dist.sharding<[[], []]>]} : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  return
}

// -----

dist.mesh ["pp", "tp"] [1, 2] {layout = {heads = ["tp"]}}
func.func @a_doubled_reduction() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[[], ["tp"]]>]} dense<1.0> : tensor<8x8xf32>
  %y = graph.matmul %x, %x {transpose_rhs, dist.shardings = [#dist.sharding<[[], []] unreduced ["tp"]>]} : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  %z = dist.collective all_reduce on #dist.channel<"activations" over ["tp"] of 2> %y {dist.shardings = [#dist.sharding<[[], []]>]} : tensor<8x8xf32> -> tensor<8x8xf32>
  // expected-error @+1 {{doubles a sum: a value that the ranks along ["tp"] have copies of is taken as a term}}
  %again = dist.collective all_reduce on #dist.channel<"activations" over ["tp"] of 2> %z {dist.shardings = [#dist.sharding<[[], []]>]} : tensor<8x8xf32> -> tensor<8x8xf32>
  return
}

// -----

dist.mesh ["pp", "tp"] [1, 2] {layout = {heads = ["tp"]}}
func.func @a_bias_on_every_rank() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[[], ["tp"]]>]} dense<1.0> : tensor<8x8xf32>
  %b = arith.constant {dist.shardings = [#dist.sharding<[[]]>]} dense<1.0> : tensor<8xf32>
  // expected-error @+1 {{doubles a sum}}
  %y = graph.matmul %x, %x bias %b {transpose_rhs, dist.shardings = [#dist.sharding<[[], []] unreduced ["tp"]>]} : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8xf32>) -> tensor<8x8xf32>
  return
}

// -----

dist.mesh ["pp", "tp"] [1, 2] {layout = {heads = ["tp"]}}
graph.parameter @w : tensor<8x8xf32> ["out", "in"] [#graph.segment<name = "w", shape = [8, 8], mean = 0.0 : f32, deviation = 0.02 : f32>]
func.func @a_gradient_that_the_update_would_not_sum() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[[], ["tp"]]>]} dense<1.0> : tensor<8x8xf32>
  %y = graph.matmul %x, %x {transpose_rhs, dist.shardings = [#dist.sharding<[[], []] unreduced ["tp"]>]} : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  // expected-error @+1 {{loses a sum}}
  graph.accumulate @w, %y : tensor<8x8xf32>
  return
}

// -----

dist.mesh ["pp", "tp"] [1, 2] {layout = {heads = ["tp"]}}
func.func @a_loss_that_every_rank_reports() {
  %loss = arith.constant {dist.shardings = [#dist.sharding<[]>]} dense<1.0> : tensor<f32>
  // expected-error @+1 {{doubles a sum}}
  graph.report "loss", %loss : tensor<f32>
  return
}

// -----

dist.mesh ["pp", "tp"] [1, 2] {layout = {heads = ["tp"]}}
func.func @operands_that_are_cut_differently() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[[], ["tp"]]>]} dense<1.0> : tensor<8x8xf32>
  %whole = arith.constant {dist.shardings = [#dist.sharding<[[], []]>]} dense<1.0> : tensor<8x8xf32>
  // expected-error @+1 {{takes a value that is cut otherwise}}
  %y = arith.mulf %x, %whole {dist.shardings = [#dist.sharding<[[], ["tp"]]>]} : tensor<8x8xf32>
  return
}
