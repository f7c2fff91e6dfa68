// An example of each pass, from which scripts/write_reference.py writes passes.md, in this order.
// The last flag of the first line is the pass, and any before it prepare its input. A second line
// of comment is the caption.

// -----
// lfc-opt --verify-model
module attributes {graph.model = {vocabulary = 4}} {
  func.func @train() attributes {graph.batch = #graph.batch<sequence = 3>} {
    %tokens = graph.input "tokens" : tensor<1x3xi32>
    return
  }
}

// -----
// lfc-opt --verify-rules
func.func @train(%x: tensor<4x4xf32>) {
  %y = graph.orthogonalize %x : tensor<4x4xf32>
  return
}

// -----
// lfc-opt --freeze-model=nf4
graph.parameter @up : tensor<8x8xf32> ["intermediate", "hidden"] [
  #graph.segment<name = "up", shape = [8, 8], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @train(%x: tensor<2x8xf32>) {
  %w = graph.weight @up : tensor<8x8xf32>
  %y = graph.matmul %x, %w {graph.layer = 0, transpose_rhs} : (tensor<2x8xf32>, tensor<8x8xf32>) -> tensor<2x8xf32>
  return
}

// -----
// lfc-opt --freeze-model --apply-lora='rank=2 alpha=6'
graph.parameter @mlp.up.weight : tensor<8x4xf32> ["intermediate", "hidden"] [
  #graph.segment<name = "mlp.up.weight", shape = [8, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @train(%x: tensor<1x3x4xf32>) {
  %w = graph.weight @mlp.up.weight : tensor<8x4xf32>
  %y = graph.matmul %x, %w {transpose_rhs} : (tensor<1x3x4xf32>, tensor<8x4xf32>) -> tensor<1x3x8xf32>
  %loss = graph.reduce sum %y [0, 1, 2] : tensor<1x3x8xf32> -> tensor<f32>
  graph.minimize %loss : tensor<f32>
  return
}

// -----
// lfc-opt --freeze-model --train-tokens=ids=5
graph.parameter @embed.weight : tensor<8x4xf32> ["vocabulary", "hidden"] [
  #graph.segment<name = "embed.weight", shape = [8, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @train(%ids: tensor<3xi32>) {
  %table = graph.weight @embed.weight : tensor<8x4xf32>
  %x = graph.embedding %table[%ids] : (tensor<8x4xf32>, tensor<3xi32>) -> tensor<3x4xf32>
  %loss = graph.reduce sum %x [0, 1] : tensor<3x4xf32> -> tensor<f32>
  graph.minimize %loss : tensor<f32>
  return
}

// -----
// lfc-opt --apply-optimizer-rules=optimizer=muon
graph.parameter @w : tensor<4x4xf32> ["out", "in"] [
  #graph.segment<name = "w", shape = [4, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @train(%x: tensor<4x4xf32>) {
  %w = graph.weight @w : tensor<4x4xf32>
  %y = graph.matmul %x, %w {transpose_rhs} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}

// -----
// lfc-opt --apply-optimizer-rules --add-reference
graph.parameter @w : tensor<4x4xf32> ["out", "in"] [
  #graph.segment<name = "w", shape = [4, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @train(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %w = graph.weight @w : tensor<4x4xf32>
  %y = graph.matmul %x, %w : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %before = graph.reference %y : tensor<4x4xf32>
  return %before : tensor<4x4xf32>
}

// -----
// lfc-opt --build-mesh='dp=2 tp=2'
func.func @train() attributes {graph.batch = #graph.batch<sequence = 4>} {
  %tokens = graph.input "tokens" {axes = ["batch", "sequence"]} : tensor<2x4xi32>
  return
}

// -----
// lfc-opt --merge-projections
graph.parameter @mlp.gate.weight : tensor<4x4xf32> ["intermediate", "hidden"] [
  #graph.segment<name = "mlp.gate.weight", shape = [4, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
graph.parameter @mlp.up.weight : tensor<4x4xf32> ["intermediate", "hidden"] [
  #graph.segment<name = "mlp.up.weight", shape = [4, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @train(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %w_gate = graph.weight @mlp.gate.weight : tensor<4x4xf32>
  %gate = graph.matmul %x, %w_gate {transpose_rhs} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %w_up = graph.weight @mlp.up.weight : tensor<4x4xf32>
  %up = graph.matmul %x, %w_up {transpose_rhs} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %y = arith.mulf %gate, %up : tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}

// -----
// lfc-opt --pad-vocabulary=multiple=8
graph.parameter @head : tensor<11x4xf32> ["vocabulary", "hidden"] [
  #graph.segment<name = "head", shape = [11, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @decode(%hidden: tensor<2x4xf32>) {
  %w = graph.weight @head : tensor<11x4xf32>
  %logits = graph.logits %hidden, %w : (tensor<2x4xf32>, tensor<11x4xf32>) -> tensor<2x11xf32>
  return
}

// -----
// lfc-opt --shard-parameters
dist.mesh ["pp", "tp"] [1, 2] {layout = {heads = ["tp"]}}
graph.parameter @q : tensor<8x4xf32> ["heads", "hidden"] [
  #graph.segment<name = "q", shape = [8, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]

// -----
// lfc-opt --apply-precision
graph.parameter @w : tensor<4x4xf32> ["out", "in"] [
  #graph.segment<name = "w", shape = [4, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @train(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %w = graph.weight @w : tensor<4x4xf32>
  %y = graph.matmul %x, %w : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %z = math.exp %y : tensor<4x4xf32>
  return %z : tensor<4x4xf32>
}

// -----
// lfc-opt --differentiate
graph.parameter @w : tensor<4x4xf32> ["out", "in"] [
  #graph.segment<name = "w", shape = [4, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @train(%x: tensor<2x4xf32>) {
  %w = graph.weight @w : tensor<4x4xf32>
  %y = graph.matmul %x, %w : (tensor<2x4xf32>, tensor<4x4xf32>) -> tensor<2x4xf32>
  %loss = graph.reduce sum %y [0, 1] : tensor<2x4xf32> -> tensor<f32>
  graph.report "loss", %loss : tensor<f32>
  graph.minimize %loss : tensor<f32>
  return
}

// -----
// lfc-opt --propagate-shardings
// A row-parallel linear layer, whose result is a partial sum.
dist.mesh ["pp", "tp"] [1, 2] {layout = {intermediate = ["tp"]}}
graph.parameter @down : tensor<4x8xf32> ["hidden", "intermediate"] [
  #graph.segment<name = "down", shape = [4, 8], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @train() {
  %x = arith.constant dense<1.0> : tensor<2x8xf32>
  %w = graph.weight @down : tensor<4x8xf32>
  %y = graph.matmul %x, %w {transpose_rhs} : (tensor<2x8xf32>, tensor<4x8xf32>) -> tensor<2x4xf32>
  %z = graph.boundary %y ["batch", "hidden"] : tensor<2x4xf32>
  graph.report "z", %z : tensor<2x4xf32>
  return
}

// -----
// lfc-opt --lower-reshards
dist.mesh ["pp", "tp"] [1, 2]
func.func @train() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[[], []] unreduced ["tp"]>]} dense<0.0> : tensor<4x4xf32>
  %y = dist.reshard %x {dist.shardings = [#dist.sharding<[["tp"], []]>]} : tensor<4x4xf32>
  return
}

// -----
// lfc-opt --verify-shardings
dist.mesh ["pp", "tp"] [1, 2]
func.func @train() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[[], []] unreduced ["tp"]>]} dense<0.0> : tensor<4x4xf32>
  %y = math.exp %x {dist.shardings = [#dist.sharding<[[], []]>]} : tensor<4x4xf32>
  return
}

// -----
// lfc-opt --localize
dist.mesh ["pp", "tp"] [1, 2]
func.func @train() {
  %x = arith.constant {dist.shardings = [#dist.sharding<[["tp"], []]>]} dense<1.0> : tensor<4x4xf32>
  %y = dist.collective all_gather on #dist.channel<"activations" over ["tp"] of 2> %x
      {dist.shardings = [#dist.sharding<[[], []]>]} : tensor<4x4xf32> -> tensor<4x4xf32>
  %sum = graph.reduce sum %y [0, 1] {dist.shardings = [#dist.sharding<[]>]} : tensor<4x4xf32> -> tensor<f32>
  graph.report "sum", %sum : tensor<f32>
  return
}

// -----
// lfc-opt --freeze-model --apply-lora=rank=2 --fold-adapters
graph.parameter @mlp.up.weight : tensor<8x4xf32> ["intermediate", "hidden"] [
  #graph.segment<name = "mlp.up.weight", shape = [8, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @train(%x: tensor<1x3x4xf32>) {
  %w = graph.weight @mlp.up.weight : tensor<8x4xf32>
  %y = graph.matmul %x, %w {transpose_rhs} : (tensor<1x3x4xf32>, tensor<8x4xf32>) -> tensor<1x3x8xf32>
  graph.report "y", %y : tensor<1x3x8xf32>
  return
}

// -----
// lfc-opt --add-kv-cache
!heads = tensor<1x1x2x4xf32>
func.func @decode(%q: !heads, %k: !heads, %v: !heads) -> !heads
    attributes {graph.batch = #graph.batch<sequence = 8, slots = 1, generates = true>} {
  %out, %lse = graph.attention %q, %k, %v <scale = 0.5 : f32> : (!heads, !heads, !heads) -> (!heads, tensor<1x2x1xf32>)
  return %out : !heads
}

// -----
// lfc-opt --add-recurrent-state
!heads = tensor<1x1x2x4xf32>
func.func @decode(%q: !heads, %k: !heads, %v: !heads, %decay: tensor<1x1x2xf32>) -> !heads
    attributes {graph.batch = #graph.batch<sequence = 8, slots = 1, generates = true>} {
  %y = graph.scan %q, %k, %v, %decay {chunk = 1} : (!heads, !heads, !heads, tensor<1x1x2xf32>) -> !heads
  return %y : !heads
}

// -----
// lfc-opt --add-cache-tasks
graph.state @recurrent.0 cache : tensor<8xf32>
func.func @prefill() -> tensor<2x4xf32>
    attributes {graph.batch = #graph.batch<sequence = 8, slots = 2, generates = true>} {
  %old = graph.read @recurrent.0[0] : tensor<2x4xf32>
  return %old : tensor<2x4xf32>
}

// -----
// lfc-opt --expand-prefix-sums
func.func @train(%x: tensor<1x4x2xf32>) -> tensor<1x4x2xf32> {
  %y = graph.prefix_sum %x along 1 : tensor<1x4x2xf32>
  return %y : tensor<1x4x2xf32>
}

// -----
// lfc-opt --expand-row-moves
func.func @train(%x: tensor<1x2x4xf32>, %from: tensor<1x3xi32>, %to: tensor<1x2xi32>) -> tensor<1x3x4xf32> {
  %y = graph.move_rows %x from %from to %to : (tensor<1x2x4xf32>, tensor<1x3xi32>, tensor<1x2xi32>) -> tensor<1x3x4xf32>
  return %y : tensor<1x3x4xf32>
}

// -----
// lfc-opt --expand-experts
// Three tokens, each routed to two of four experts.
!x = tensor<3x4xf32>
!gate_up = tensor<4x2x8x4xf32>
!down = tensor<4x4x8xf32>
func.func @train(%x: !x, %ids: tensor<3x2xi32>, %weights: tensor<3x2xf32>, %gate_up: !gate_up, %down: !down) -> !x {
  %y = graph.experts %x, %ids, %weights, %gate_up, %down : (!x, tensor<3x2xi32>, tensor<3x2xf32>, !gate_up, !down) -> !x
  return %y : !x
}

// -----
// lfc-opt --choose-recompute
// The backward pass saves the first matmul's result, and recomputes its exponential.
func.func @train(%x: tensor<4x4xf32>, %w: tensor<4x4xf32>, %dz: tensor<4x4xf32>) -> (tensor<4x4xf32>, tensor<4x4xf32>) {
  %y = graph.matmul %x, %w {graph.layer = 0} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %z = math.exp %y {graph.layer = 0} : tensor<4x4xf32>
  %out = graph.matmul %z, %w {graph.layer = 0} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %dy = arith.mulf %dz, %z {graph.layer = 0, graph.phase = "input_gradient"} : tensor<4x4xf32>
  return %out, %dy : tensor<4x4xf32>, tensor<4x4xf32>
}

// -----
// lfc-opt --expand-loss-head
func.func @evaluate(%hidden: tensor<2x4xf32>, %w: tensor<8x4xf32>, %targets: tensor<2xi32>) -> tensor<2xf32> {
  %logp = graph.loss_head %hidden, %w, %targets {vocabulary = 8} : (tensor<2x4xf32>, tensor<8x4xf32>, tensor<2xi32>) -> tensor<2xf32> {
  ^bb0(%logits: tensor<8xf32>, %logsumexp: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
    graph.yield %log_prob : tensor<f32>
  }
  return %logp : tensor<2xf32>
}

// -----
// lfc-opt --expand-attention
// A ring of two context-parallel ranks.
!heads = tensor<1x4x1x2xf32>
dist.mesh ["pp", "cp"] [1, 2] {ring = ["cp"]}
func.func @train(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %out, %lse = graph.attention %q, %k, %v <scale = 1.0 : f32> {dist.block_of = #dist.sharding<[[], ["cp"], [], []]>}
      : (!heads, !heads, !heads) -> (!heads, tensor<1x1x4xf32>)
  return %out : !heads
}

// -----
// lfc-opt --narrow-across-scans
!heads = tensor<1x4x1x8xbf16>
!wide = tensor<1x4x1x8xf32>
!decays = tensor<1x4x1xf32>
func.func @train(%x: !heads, %decay: !decays, %z: !wide) -> (!heads, !heads) {
  %square = arith.mulf %z, %z : !wide
  %d:4 = graph.scan_grad %x, %x, %x, %decay, %x {chunk = 4}
      : (!heads, !heads, !heads, !decays, !heads) -> (!heads, !heads, !heads, !decays)
  %narrow = arith.truncf %square : !wide to !heads
  return %d#0, %narrow : !heads, !heads
}

// -----
// lfc-opt --expand-convolutions
func.func @train(%x: tensor<1x4x8xf32>, %w: tensor<8x1x2xf32>) -> tensor<1x4x8xf32> {
  %y = graph.convolution %x, %w : (tensor<1x4x8xf32>, tensor<8x1x2xf32>) -> tensor<1x4x8xf32>
  return %y : tensor<1x4x8xf32>
}

// -----
// lfc-opt --expand-scans
// A single chunk.
!heads = tensor<1x4x1x2xf32>
func.func @train(%q: !heads, %k: !heads, %v: !heads, %decay: tensor<1x4x1xf32>) -> !heads {
  %y = graph.scan %q, %k, %v, %decay {chunk = 4} : (!heads, !heads, !heads, tensor<1x4x1xf32>) -> !heads
  return %y : !heads
}

// -----
// lfc-opt --expand-delta-rules
// A single chunk, whose inverse takes one step of doubling.
!heads = tensor<1x4x1x2xf32>
!scalars = tensor<1x4x1xf32>
func.func @train(%q: !heads, %k: !heads, %v: !heads, %decay: !scalars, %beta: !scalars) -> !heads {
  %y = graph.delta_rule %q, %k, %v, %decay, %beta {chunk = 4} : (!heads, !heads, !heads, !scalars, !scalars) -> !heads
  return %y : !heads
}

// -----
// lfc-opt --expand-composites
// One of lfc's ops stands in for a plugin's.
func.func @train(%x: tensor<1x2x4xf32>) -> tensor<1x2x4xf32> {
  %y = graph.prefix_sum %x along 1 : tensor<1x2x4xf32>
  return %y : tensor<1x2x4xf32>
}

// -----
// lfc-opt --advance-weight-gradients
func.func @train(%dy: tensor<4x4xf32>, %w: tensor<4x4xf32>, %x: tensor<4x4xf32>) {
  %dx = graph.matmul %dy, %w {graph.phase = "input_gradient"} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %sum = dist.collective all_reduce on #dist.channel<"activations" over ["tp"] of 2> %dx : tensor<4x4xf32> -> tensor<4x4xf32>
  %next = math.exp %sum : tensor<4x4xf32>
  %dw = graph.matmul %dy, %x {graph.phase = "weight_gradient", transpose_lhs} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}

// -----
// lfc-opt --hide-exchanges
// The second matmul is the shared expert's.
func.func @train(%x: tensor<4x4xf32>, %routes: tensor<2x3xi32>, %w_routed: tensor<4x4xf32>, %w_shared: tensor<4x4xf32>) {
  %sent = dist.exchange to_experts on #dist.channel<"experts" over ["dp"] of 2> %x by %routes
      : (tensor<4x4xf32>, tensor<2x3xi32>) -> tensor<4x4xf32>
  %routed = graph.matmul %sent, %w_routed : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %shared = graph.matmul %x, %w_shared : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}

// -----
// lfc-opt --slice-products=slices=2
func.func @train(%x: tensor<4x4xf32>, %w: tensor<4x4xf32>) -> tensor<2x4xf32> {
  %y = graph.matmul %x, %w : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %sum = dist.collective reduce_scatter on #dist.channel<"activations" over ["tp"] of 2> %y : tensor<4x4xf32> -> tensor<2x4xf32>
  return %sum : tensor<2x4xf32>
}

// -----
// lfc-opt --pack-collectives
func.func @train(%x: tensor<1x4x3xf32>) -> tensor<1x4x6xf32> {
  %y = dist.collective all_gather on #dist.channel<"activations" over ["tp"] of 2> %x {joined = 2} : tensor<1x4x3xf32> -> tensor<1x4x6xf32>
  return %y : tensor<1x4x6xf32>
}

// -----
// lfc-opt --apply-fp8='scaling=tensor tensors'
func.func @train(%x: tensor<16x16xbf16>, %w: tensor<16x16xbf16>) -> tensor<16x16xbf16> {
  %y = graph.matmul %x, %w {graph.layer = 0, transpose_rhs} : (tensor<16x16xbf16>, tensor<16x16xbf16>) -> tensor<16x16xbf16>
  return %y : tensor<16x16xbf16>
}

// -----
// lfc-opt --cut-stages='layers=1,1'
// Two layers on two pipeline ranks.
dist.mesh ["pp"] [2]
graph.parameter @w : tensor<4x4xf32> ["out", "in"] [
  #graph.segment<name = "w", shape = [4, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @evaluate() {
  %w = graph.weight @w : tensor<4x4xf32>
  %x = math.exp %w {graph.layer = 0} : tensor<4x4xf32>
  %y = math.tanh %x {graph.layer = 1} : tensor<4x4xf32>
  graph.report "y", %y : tensor<4x4xf32>
  return
}

// -----
// lfc-opt --group-parameters
dist.mesh ["pp", "dp"] [1, 2]
graph.parameter @w : tensor<4x4xf32> ["out", "in"] [
  #graph.segment<name = "w", shape = [4, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
  {summed = ["dp"]}

// -----
// lfc-opt --group-parameters=zero=3 --read-weights
dist.mesh ["pp", "dp"] [1, 2]
graph.parameter @w : tensor<4x4xf32> ["out", "in"] [
  #graph.segment<name = "w", shape = [4, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
  {summed = ["dp"]}
func.func @train(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %w = graph.weight @w : tensor<4x4xf32>
  %y = graph.matmul %x, %w : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}

// -----
// lfc-opt --cut-stages=micro-batches=2 --group-parameters --accumulate-gradients
graph.parameter @w : tensor<4x4xf32> ["out", "in"] [
  #graph.segment<name = "w", shape = [4, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @train(%dy: tensor<4x4xf32>, %x: tensor<4x4xf32>) {
  %dw = graph.matmul %dy, %x {transpose_lhs} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  graph.accumulate @w, %dw : tensor<4x4xf32>
  return
}

// -----
// lfc-opt --cut-stages --accumulate-gradients --finish-sums
dist.mesh ["pp", "dp"] [1, 2]
func.func @evaluate(%loss: tensor<f32>) {
  graph.report "loss", %loss : tensor<f32>
  return
}

// -----
// lfc-opt --cut-stages --group-parameters --accumulate-gradients --add-adamw
graph.parameter @w : tensor<4x4xf32> ["out", "in"] [
  #graph.segment<name = "w", shape = [4, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @train(%change: tensor<4x4xf32>) {
  graph.accumulate @w, %change : tensor<4x4xf32>
  return
}

// -----
// lfc-opt --apply-optimizer-rules=optimizer=muon --cut-stages --group-parameters --read-weights --add-muon
graph.parameter @w : tensor<4x4xf32> ["out", "in"] [
  #graph.segment<name = "w", shape = [4, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @train(%x: tensor<4x4xf32>) {
  %w = graph.weight @w : tensor<4x4xf32>
  %y = graph.matmul %x, %w {transpose_rhs} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}

// -----
// lfc-opt --expand-orthogonalize='steps=1 bf16'
func.func @update(%m: tensor<1x4x8xf32>) -> tensor<1x4x8xf32> {
  %direction = graph.orthogonalize %m : tensor<1x4x8xf32>
  return %direction : tensor<1x4x8xf32>
}

// -----
// lfc-opt --cut-stages --group-parameters --accumulate-gradients --add-adamw --add-bias-update
graph.parameter @bias : tensor<4xf32> ["experts"] [
  #graph.segment<name = "bias", shape = [1, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
  {balancing_rate = 0.25 : f32}
func.func @train(%change: tensor<4xf32>) {
  graph.accumulate @bias, %change : tensor<4xf32>
  return
}

// -----
// lfc-opt --cut-stages --group-parameters --accumulate-gradients --add-adamw --add-local-update
graph.parameter @a : tensor<2x4xf32> ["rank", "hidden"] [
  #graph.segment<name = "a", shape = [2, 4], mean = 0.0 : f32, deviation = 1.0 : f32>]
  {training = #graph.training<optimizer = local, lr_scale = 0.25 : f32>}
func.func @train(%change: tensor<2x4xf32>) {
  graph.accumulate @a, %change : tensor<2x4xf32>
  return
}

// -----
// lfc-opt --add-initializer
graph.state @masters weights : tensor<16xf32>
graph.state @gradients gradients : tensor<16xf32>
graph.group @all {length = 16, masters = @masters, gradients = @gradients, ranks = array<i64: 0>, replicas = 1, shards = 1, summed = [], zero = 0}
graph.parameter @w : tensor<4x4xf32> ["out", "in"] [
  #graph.segment<name = "w", shape = [4, 4], mean = 0.0 : f32, deviation = 1.0 : f32>] in @all[0]

// -----
// lfc-opt --apply-fp8='scaling=block tensors blocks' --cut-stages --group-parameters --read-weights --add-initializer=draws=false --store-fp8-weights
graph.parameter @w : tensor<16x16xf32> ["out", "in"] [
  #graph.segment<name = "w", shape = [16, 16], mean = 0.0 : f32, deviation = 1.0 : f32>]
func.func @train(%x: tensor<16x16xbf16>) -> tensor<16x16xbf16> {
  %w = graph.weight @w : tensor<16x16xbf16>
  %y = graph.matmul %x, %w {graph.layer = 0, transpose_rhs} : (tensor<16x16xbf16>, tensor<16x16xbf16>) -> tensor<16x16xbf16>
  return %y : tensor<16x16xbf16>
}

// -----
// lfc-opt --split-reductions
func.func @train(%x: tensor<4096x1024xf32>) -> tensor<1024xf32> {
  %sum = graph.reduce sum %x [0] : tensor<4096x1024xf32> -> tensor<1024xf32>
  return %sum : tensor<1024xf32>
}

// -----
// lfc-opt --insert-copies
// A library reads its operands from memory.
func.func @train(%x: tensor<4x4xf32>) {
  %ones = arith.constant dense<1.0> : tensor<4x4xf32>
  %y = graph.matmul %ones, %x : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}

// -----
// lfc-opt --limit-tokens
func.func @train(%table: tensor<8x4xf32>, %w: tensor<4x4xf32>) {
  %ids = graph.input "tokens" {extent = #graph.extent<name = "tokens", size = 16>} : tensor<1x16xi32>
  %x = graph.embedding %table[%ids] : (tensor<8x4xf32>, tensor<1x16xi32>) -> tensor<1x16x4xf32>
  %y = graph.matmul %x, %w : (tensor<1x16x4xf32>, tensor<4x4xf32>) -> tensor<1x16x4xf32>
  return
}

// -----
// lfc-opt --fuse
func.func @train(%x: tensor<2x4xf32>) -> tensor<2xf32> {
  %squares = arith.mulf %x, %x : tensor<2x4xf32>
  %sum = graph.reduce sum %squares [1] : tensor<2x4xf32> -> tensor<2xf32>
  %scale = math.rsqrt %sum : tensor<2xf32>
  return %scale : tensor<2xf32>
}

// -----
// lfc-opt --fuse --limit-rows
func.func @train(%x: tensor<8x4xf32>, %w: tensor<2x4x4xf32>, %offsets: tensor<3xi32>) -> tensor<8x4xf32> {
  %y = graph.grouped_matmul %x, %w, %offsets {mean_rows = 2} : (tensor<8x4xf32>, tensor<2x4x4xf32>, tensor<3xi32>) -> tensor<8x4xf32>
  %z = math.exp %y : tensor<8x4xf32>
  return %z : tensor<8x4xf32>
}

// -----
// lfc-opt --fuse --bufferize
graph.state @s other : tensor<32xf32>
func.func @train() {
  %x = graph.read @s[0] : tensor<4x4xf32>
  %y = graph.matmul %x, %x : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %z = math.exp %y : tensor<4x4xf32>
  graph.write @s[16], %z : tensor<4x4xf32>
  return
}

// -----
// lfc-opt --fuse-matmuls
// The launch that reads the matmul's result becomes its epilogue.
exec.kernel @square [memref<4x4xbf16>] -> [memref<4x4xbf16>] overwrites [0] alignment 1 {
^bb0(%x: tensor<4x4xbf16>):
  %y = arith.mulf %x, %x : tensor<4x4xbf16>
  graph.yield %y : tensor<4x4xbf16>
}
func.func @train() {
  %a_bytes = exec.alloc activations : memref<32xi8>
  %a = exec.view %a_bytes[0] : memref<32xi8> -> memref<4x4xbf16>
  %c_bytes = exec.alloc activations : memref<32xi8>
  %c = exec.view %c_bytes[0] : memref<32xi8> -> memref<4x4xbf16>
  exec.gemm %a, %a -> %c : memref<4x4xbf16>, memref<4x4xbf16>, memref<4x4xbf16>
  exec.launch @square(%c) -> (%c) : (memref<4x4xbf16>) -> memref<4x4xbf16>
  return
}

// -----
// lfc-opt --assign-libraries=target=cuda:sm_90
!heads = memref<1x4x1x8xf32>
func.func @train(%x: memref<16x16xbf16>, %y: memref<16x16xbf16>, %q: !heads, %out: !heads, %lse: memref<1x1x4xf32>) {
  exec.gemm %x, %x -> %y : memref<16x16xbf16>, memref<16x16xbf16>, memref<16x16xbf16>
  exec.attention %q, %q, %q -> %out, %lse <scale = 1.0 : f32> : !heads, !heads, !heads, !heads, memref<1x1x4xf32>
  return
}

// -----
// lfc-opt --pair-tasks
#experts = #dist.channel<"experts" over ["ep"] of 2>
func.func @forward() attributes {dist.stage = 0, dist.parts = "F"} {
  %bytes = exec.alloc activations : memref<192xi8>
  %x = exec.view %bytes[0] : memref<192xi8> -> memref<4x4xf32>
  %y = exec.view %bytes[64] : memref<192xi8> -> memref<4x4xf32>
  %routes = exec.view %bytes[128] : memref<192xi8> -> memref<2x3xi32>
  %sent = exec.start to_experts on #experts %x -> %y by %routes : memref<4x4xf32>, memref<4x4xf32>, memref<2x3xi32>
  exec.wait %sent
  exec.gemm %y, %y -> %x : memref<4x4xf32>, memref<4x4xf32>, memref<4x4xf32>
  return
}
func.func @backward() attributes {dist.stage = 3, dist.parts = "I"} {
  %bytes = exec.alloc activations : memref<192xi8>
  %x = exec.view %bytes[0] : memref<192xi8> -> memref<4x4xf32>
  %y = exec.view %bytes[64] : memref<192xi8> -> memref<4x4xf32>
  %routes = exec.view %bytes[128] : memref<192xi8> -> memref<2x3xi32>
  %sent = exec.start to_experts on #experts %x -> %y by %routes : memref<4x4xf32>, memref<4x4xf32>, memref<2x3xi32>
  exec.wait %sent
  exec.gemm %y, %y -> %x : memref<4x4xf32>, memref<4x4xf32>, memref<4x4xf32>
  return
}
exec.entry "train" on 0 {
  exec.step run @forward[1] {paired}
  exec.step run @backward[0]
}

// -----
// lfc-opt --overlap-collectives
func.func @train() {
  %a_bytes = exec.alloc activations : memref<64xi8>
  %a = exec.view %a_bytes[0] : memref<64xi8> -> memref<4x4xf32>
  %b_bytes = exec.alloc activations : memref<64xi8>
  %b = exec.view %b_bytes[0] : memref<64xi8> -> memref<4x4xf32>
  %c_bytes = exec.alloc activations : memref<64xi8>
  %c = exec.view %c_bytes[0] : memref<64xi8> -> memref<4x4xf32>
  %sum = exec.start all_reduce on #dist.channel<"gradients" over ["dp"] of 2> %a -> %a : memref<4x4xf32>, memref<4x4xf32>
  exec.wait %sum
  exec.gemm %b, %b -> %c : memref<4x4xf32>, memref<4x4xf32>, memref<4x4xf32>
  return
}

// -----
// lfc-opt --offload=optimizer
exec.buffer @masters weights 64
exec.buffer @mean optimizer 64
exec.bucket @bucket {length = 16, shards = 1, axes = [], ranks = array<i64: 0>, masters = @masters, optimizer = {mean = @mean}}
func.func @update() {
  %mean_bytes = exec.address @mean : memref<64xi8>
  %mean = exec.view %mean_bytes[0] : memref<64xi8> -> memref<4x4xf32>
  %masters_bytes = exec.address @masters : memref<64xi8>
  %masters = exec.view %masters_bytes[0] : memref<64xi8> -> memref<4x4xf32>
  exec.gemm %mean, %mean -> %masters : memref<4x4xf32>, memref<4x4xf32>, memref<4x4xf32>
  return
}

// -----
// lfc-opt --plan-memory
// The first and last allocations are never live together.
func.func @train() {
  %a_bytes = exec.alloc activations : memref<64xi8>
  %a = exec.view %a_bytes[0] : memref<64xi8> -> memref<4x4xf32>
  %b_bytes = exec.alloc activations : memref<64xi8>
  %b = exec.view %b_bytes[0] : memref<64xi8> -> memref<4x4xf32>
  %c_bytes = exec.alloc activations : memref<64xi8>
  %c = exec.view %c_bytes[0] : memref<64xi8> -> memref<4x4xf32>
  exec.gemm %a, %a -> %b : memref<4x4xf32>, memref<4x4xf32>, memref<4x4xf32>
  exec.gemm %b, %b -> %c : memref<4x4xf32>, memref<4x4xf32>, memref<4x4xf32>
  return
}

// -----
// lfc-opt --verify-memory
exec.buffer @masters weights 300 at 0
exec.buffer @loss other 4 at 256

// -----
// lfc-opt --verify-streams
func.func @train() {
  %a_bytes = exec.alloc activations at 0 : memref<64xi8>
  %a = exec.view %a_bytes[0] : memref<64xi8> -> memref<4x4xf32>
  %b_bytes = exec.alloc activations at 256 : memref<64xi8>
  %b = exec.view %b_bytes[0] : memref<64xi8> -> memref<4x4xf32>
  %sum = exec.start all_reduce on #dist.channel<"gradients" over ["dp"] of 2> %a -> %a : memref<4x4xf32>, memref<4x4xf32>
  exec.gemm %a, %a -> %b : memref<4x4xf32>, memref<4x4xf32>, memref<4x4xf32>
  exec.wait %sum
  return
}

// -----
// lfc-opt --verify-ranks
exec.transfer @down @a -> @b on #dist.channel<"activations" over [] of 2 between 0, 1>
exec.transfer @up @c -> @d on #dist.channel<"gradients" over [] of 2 between 1, 0>
exec.entry "train" on 0 {
  exec.step start @down[0]
  exec.step wait @down[0]
  exec.step start @up[0]
  exec.step wait @up[0]
}
exec.entry "train" on 1 {
  exec.step start @up[0]
  exec.step wait @up[0]
  exec.step start @down[0]
  exec.step wait @down[0]
}
