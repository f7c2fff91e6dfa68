// RUN: lfc-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{names 1 axes of}}
graph.parameter @w : tensor<2x4xf32> ["out"] []

// -----

// expected-error @+1 {{has segment "b" at 2, inside the one before, which ends at 4}}
graph.parameter @w : tensor<8xf32> ["out"] [#graph.segment<name = "a", shape = [4], mean = 0.0 : f32, deviation = 0.0 : f32>, #graph.segment<name = "b", shape = [4], offset = 2, mean = 0.0 : f32, deviation = 0.0 : f32>]

// -----

// expected-error @+1 {{has segments that end at 9}}
graph.parameter @w : tensor<8xf32> ["out"] [#graph.segment<name = "a", shape = [9], mean = 0.0 : f32, deviation = 0.0 : f32>]

// -----

graph.state @a weights : tensor<8xf32>
graph.state @b gradients : tensor<8xf32>
graph.state @c weights : tensor<4xbf16>
// expected-error @+1 {{needs @b to have 4 elements, not 8}}
graph.group @g {masters = @a, gradients = @b, compute = @c, length = 4, ranks = array<i64: 0>, summed = [], zero = 0, shards = 1, replicas = 1}

// -----

func.func @f(%x: tensor<6xf32>, %at: tensor<2xi32>) {
  // expected-error @+1 {{of 6 elements}}
  %0 = graph.slice %x at %at [#graph.share<dimension = 0, coordinate = 1, count = 2, zigzag = true>] : (tensor<6xf32>, tensor<2xi32>) -> tensor<3xf32>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{refers to @w, which is no graph.parameter}}
  %w = graph.weight @w : tensor<4xf32>
  return
}

// -----

graph.parameter @w : tensor<8xf32> ["out"] []
func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{has 'tensor<2x4xf32>', but @w is 'tensor<8xf32>'}}
  graph.accumulate @w, %x : tensor<2x4xf32>
  return
}

// -----

graph.state @s other : tensor<8xf32>
func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{reaches 'tensor<2x4xf32>' at 1}}
  graph.write @s[1], %x : tensor<2x4xf32>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{needs a stream and a site if it is random}}
  %0 = graph.input "random" : tensor<8xi32>
  return
}

// -----

func.func @f(%s: tensor<4xi32>) {
  // expected-error @+1 {{needs a state of 8 words}}
  %0 = graph.random %s : tensor<4xi32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{no layer's number, phase, extent or batch}}
  %0 = graph.copy %x {graph.phase = "sideways"} : tensor<2x4xf32>
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{may make only its input's last dimension the last}}
  %0 = graph.broadcast %x [1, 0] : tensor<2x4xf32> -> tensor<4x2xf32>
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{cannot put}}
  %0 = graph.broadcast %x [0, 1] : tensor<2x4xf32> -> tensor<2x3x4xf32>
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{turns 8 elements into 9}}
  %0 = graph.reshape %x : tensor<2x4xf32> -> tensor<9xf32>
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{has parts that add up to 3, but needs 4}}
  %0 = graph.split %x along 1 : tensor<2x4xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{has 'tensor<2x4xf32>' as a part of}}
  %0 = graph.concat %x along 0 : tensor<2x4xf32> -> tensor<2x5xf32>
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{leaves shape [2]}}
  %0 = graph.reduce sum %x [1] : tensor<2x4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{with none empty}}
  %0 = graph.strip_sum %x : tensor<2x4xf32> -> tensor<3x4xf32>
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{multiplies 2 x 4 by 2 x 4}}
  %0 = graph.matmul %x, %x : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{a result of that type or f32}}
  %0 = graph.matmul %x, %x {transpose_rhs} : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x2xbf16>
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{adds a bias of}}
  %0 = graph.matmul %x, %x bias %x {transpose_rhs} : (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x2xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>, %k: tensor<1x8x3x16xf32>) {
  // expected-error @+1 {{cannot attend with}}
  %0:2 = graph.attention %q, %k, %k <scale = 1.0 : f32> : (tensor<1x8x4x16xf32>, tensor<1x8x3x16xf32>, tensor<1x8x3x16xf32>) -> (tensor<1x8x4x16xf32>, tensor<1x4x8xf32>)
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>) {
  // expected-error @+1 {{needs a random state if it has dropout}}
  %0:2 = graph.attention %q, %q, %q <scale = 1.0 : f32, dropout = 0.5 : f32> : (tensor<1x8x4x16xf32>, tensor<1x8x4x16xf32>, tensor<1x8x4x16xf32>) -> (tensor<1x8x4x16xf32>, tensor<1x4x8xf32>)
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>, %ids: tensor<3xi32>) {
  // expected-error @+1 {{needs a row of}}
  %0 = graph.embedding %x[%ids] : (tensor<2x4xf32>, tensor<3xi32>) -> tensor<3x5xf32>
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>, %t: tensor<2xi32>) {
  // expected-error @+1 {{has a vocabulary of 3, but a weight of 2 rows}}
  %0 = graph.loss_head %x, %x, %t {vocabulary = 3} : (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2xi32>) -> tensor<2xf32> {
  ^bb0(%logits: tensor<3xf32>, %lse: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
    graph.yield %log_prob : tensor<f32>
  }
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{yields a value that it does not compute}}
  %0 = graph.fusion(%x) : (tensor<2x4xf32>) -> tensor<2x4xf32> {
  ^bb0(%a: tensor<2x4xf32>):
    graph.yield %a : tensor<2x4xf32>
  }
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{holds ops that cannot run in one sweep}}
  %0 = graph.fusion(%x) : (tensor<2x4xf32>) -> tensor<8xf32> {
  ^bb0(%a: tensor<2x4xf32>):
    %1 = math.exp %a : tensor<2x4xf32>
    %2 = graph.reshape %1 : tensor<2x4xf32> -> tensor<8xf32>
    %3 = math.exp %2 : tensor<8xf32>
    graph.yield %3 : tensor<8xf32>
  }
  return
}

// -----

func.func @f(%x: tensor<8x4xf32>, %count: tensor<i32>) {
  // expected-error @+1 {{has a limit, so it needs an i32 count as its last input, and a domain of that many equal runs}}
  %0 = graph.fusion(%x, %count) {limit = 3} : (tensor<8x4xf32>, tensor<i32>) -> tensor<2x4xf32> {
  ^bb0(%a: tensor<8x4xf32>, %rows: tensor<i32>):
    %1 = graph.strip_sum %a : tensor<8x4xf32> -> tensor<2x4xf32>
    graph.yield %1 : tensor<2x4xf32>
  }
  return
}

// -----

func.func @f(%x: tensor<2x3x8xf32>, %from: tensor<2x5xi32>) {
  // expected-error @+1 {{needs a target for each vector}}
  %y = graph.move_rows %x from %from to %from : (tensor<2x3x8xf32>, tensor<2x5xi32>, tensor<2x5xi32>) -> tensor<2x5x8xf32>
  return
}

// -----

func.func @f(%x: tensor<2x8xf32>, %w: tensor<5x8xf32>, %bias: tensor<8xf32>) {
  // expected-error @+1 {{needs a bias for each row}}
  %y = graph.logits %x, %w bias %bias : (tensor<2x8xf32>, tensor<5x8xf32>, tensor<8xf32>) -> tensor<2x5xf32>
  return
}

// -----

func.func @f(%x: tensor<2x8xf32>, %w: tensor<5x8xf32>) {
  // expected-error @+1 {{cannot make 'tensor<2x6xf32>'}}
  %y = graph.logits %x, %w : (tensor<2x8xf32>, tensor<5x8xf32>) -> tensor<2x6xf32>
  return
}

// -----

func.func @f(%x: tensor<f32>) {
  // expected-error @+1 {{needs a dimension in each operand}}
  %y = graph.matmul %x, %x : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>, %sinks: tensor<2xf32>) {
  // expected-error @+1 {{needs a sink for each of its 4 heads, but has 'tensor<2xf32>'}}
  %0:2 = graph.attention %q, %q, %q sinks %sinks <scale = 1.0 : f32> : (tensor<1x8x4x16xf32>, tensor<1x8x4x16xf32>, tensor<1x8x4x16xf32>, tensor<2xf32>) -> (tensor<1x8x4x16xf32>, tensor<1x4x8xf32>)
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>) {
  // expected-error @+1 {{has gaps, so it needs spans of [batch, length, 5]}}
  %0:2 = graph.attention %q, %q, %q <scale = 1.0 : f32, gaps = true> : (tensor<1x8x4x16xf32>, tensor<1x8x4x16xf32>, tensor<1x8x4x16xf32>) -> (tensor<1x8x4x16xf32>, tensor<1x4x8xf32>)
  return
}

// -----

// expected-error @+1 {{a chunk must be positive and causal, but is 4}}
func.func private @f() attributes {settings = #graph.attention<scale = 1.0 : f32, causal = false, chunk = 4>}

// -----

graph.state @a weights : tensor<4xbf16>
graph.state @b optimizer : tensor<4xi32>
graph.state @c optimizer : tensor<4xi32>
// expected-error @+1 {{is packed, so its optimizer needs one state for all names}}
graph.group @g {masters = @a, gradients = @a, optimizer = {exp_avg = @b, exp_avg_sq = @c}, packed, length = 4, ranks = array<i64: 0>, summed = [], zero = 0, shards = 1, replicas = 1}

// -----

func.func @f(%x: tensor<1x2x4xf32>, %y: tensor<1x4x4xf32>) {
  // expected-error @+1 {{is symmetric, but its result is not square}}
  %0 = graph.batch_matmul %x, %y {symmetric} : (tensor<1x2x4xf32>, tensor<1x4x4xf32>) -> tensor<1x2x4xf32>
  return
}
