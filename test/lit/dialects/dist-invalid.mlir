// RUN: lfc-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{has no axis "tp"}}
dist.mesh ["pp", "dp"] [1, 2] {layout = {heads = ["tp"]}}

// -----

// expected-error @+1 {{needs a positive size for each axis}}
dist.mesh ["pp", "dp"] [1]

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{axis "tp" is used twice}}
  %y = math.exp %x {dist.shardings = [#dist.sharding<[["tp"]] unreduced ["tp"]>]} : tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs a sharding for each result, with axes for each dimension}}
  %y = math.exp %x {dist.shardings = [#dist.sharding<[[], []]>]} : tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{cannot turn shape [4] into [4] among 2 members}}
  %y = dist.collective all_gather on #dist.channel<"activations" over ["tp"] of 2> %x : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs each of its 2 members to be the source of one other}}
  %y = dist.collective permute on #dist.channel<"activations" over ["tp"] of 2> %x {sources = array<i64: 0, 1>} : tensor<4xf32> -> tensor<4xf32>
  return
}
