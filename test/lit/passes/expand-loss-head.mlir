// RUN: lfc-opt %s --expand-loss-head=chunk-bytes=192 | FileCheck %s --implicit-check-not=graph.matmul --implicit-check-not=loss_head

// Three tokens' logits fill the budget. Each chunk's are made once, and feed both gradients.
// CHECK-LABEL: @weights_known
// CHECK: graph.matmul {{.*}} -> tensor<3x16xf32>
// CHECK: dense<-1.2676506E+30>
// CHECK: graph.matmul {{.*}}input_gradient{{.*}} -> tensor<3x4xf32>
// CHECK: %[[DW:.*]] = graph.matmul {{.*}}input_gradient{{.*}} -> tensor<16x4xf32>
// CHECK: graph.matmul {{.*}} -> tensor<2x16xf32>
// CHECK: graph.matmul {{.*}}input_gradient{{.*}} -> tensor<2x4xf32>
// CHECK: graph.matmul {{.*}} init %[[DW]]
func.func @weights_known(%h: tensor<5x4xf32>, %w: tensor<16x4xf32>, %t: tensor<5xi32>)
    -> (tensor<5xf32>, tensor<5x4xf32>, tensor<16x4xf32>) {
  %p = graph.loss_head %h, %w, %t {vocabulary = 11} : (tensor<5x4xf32>, tensor<16x4xf32>, tensor<5xi32>) -> tensor<5xf32> {
  ^bb0(%logits: tensor<11xf32>, %lse: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
    graph.yield %log_prob : tensor<f32>
  }
  %g = arith.constant dense<-0.2> : tensor<5xf32>
  %d:2 = graph.loss_head_grad %h, %w, %t, %g {vocabulary = 11} : (tensor<5x4xf32>, tensor<16x4xf32>, tensor<5xi32>, tensor<5xf32>) -> (tensor<5x4xf32>, tensor<16x4xf32>) {
  ^bb0(%logits: tensor<11xf32>, %lse: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
    graph.yield %log_prob : tensor<f32>
  }
  return %p, %d#0, %d#1 : tensor<5xf32>, tensor<5x4xf32>, tensor<16x4xf32>
}

// CHECK-LABEL: @weights_follow_from_the_result
// CHECK: graph.matmul {{.*}} {transpose_rhs}
// CHECK: math.tanh
// CHECK: graph.matmul {{.*}}"recompute"
// CHECK: graph.matmul {{.*}}"input_gradient"
// CHECK: graph.matmul {{.*}}"input_gradient", transpose_lhs
func.func @weights_follow_from_the_result(%h: tensor<2x4xf32>, %w: tensor<16x4xf32>, %t: tensor<2xi32>)
    -> (tensor<2x4xf32>, tensor<16x4xf32>) {
  %p = graph.loss_head %h, %w, %t {vocabulary = 16} : (tensor<2x4xf32>, tensor<16x4xf32>, tensor<2xi32>) -> tensor<2xf32> {
  ^bb0(%logits: tensor<16xf32>, %lse: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
    graph.yield %log_prob : tensor<f32>
  }
  %g = math.tanh %p : tensor<2xf32>
  %d:2 = graph.loss_head_grad %h, %w, %t, %g {vocabulary = 16} : (tensor<2x4xf32>, tensor<16x4xf32>, tensor<2xi32>, tensor<2xf32>) -> (tensor<2x4xf32>, tensor<16x4xf32>) {
  ^bb0(%logits: tensor<16xf32>, %lse: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
    graph.yield %log_prob : tensor<f32>
  }
  return %d#0, %d#1 : tensor<2x4xf32>, tensor<16x4xf32>
}

// Ranks that share the vocabulary exchange three numbers a token, once.
dist.mesh ["pp", "tp"] [1, 2]
// CHECK-LABEL: @shared_vocabulary
// CHECK: graph.matmul
// CHECK: graph.slice {{.*}} (tensor<2x32xi32>, tensor<2xi32>) -> tensor<2x16xi32>
// CHECK: dist.collective all_gather {{.*}} tensor<1x6xf32> -> tensor<2x6xf32>
// CHECK-NOT: dist.collective
func.func @shared_vocabulary(%h: tensor<2x4xf32>, %w: tensor<16x4xf32>, %t: tensor<2xi32>) -> tensor<2xf32> {
  %p = graph.loss_head %h, %w, %t {vocabulary = 20, dist.block_of = #dist.sharding<[["tp"], []]>} : (tensor<2x4xf32>, tensor<16x4xf32>, tensor<2xi32>) -> tensor<2xf32> {
  ^bb0(%logits: tensor<20xf32>, %lse: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
    graph.yield %log_prob : tensor<f32>
  }
  return %p : tensor<2xf32>
}

// A body's own reduction leaves the padding out, and is finished across ranks. So is its gradient
// masked.
// CHECK-LABEL: @own_loss
// CHECK: graph.matmul
// CHECK: %[[SQUARES:.*]] = arith.mulf %[[LOGITS:.*]], %[[LOGITS]] {{.*}} : tensor<2x16xf32>
// CHECK: %[[REAL:.*]] = arith.select %{{.*}}, %[[SQUARES]],
// CHECK: graph.reduce sum %[[REAL]] [1]
// CHECK: dist.collective all_gather {{.*}} tensor<1x2xf32> -> tensor<2x2xf32>
// CHECK: math.sqrt {{.*}} : tensor<2xf32>
// CHECK: arith.cmpi slt, {{.*}} : tensor<2x16xi32>
// CHECK-COUNT-2: graph.matmul
func.func @own_loss(%h: tensor<2x4xf32>, %w: tensor<16x4xf32>, %t: tensor<2xi32>, %g: tensor<2xf32>)
    -> (tensor<2xf32>, tensor<2x4xf32>, tensor<16x4xf32>) {
  %p = graph.loss_head %h, %w, %t {vocabulary = 20, dist.block_of = #dist.sharding<[["tp"], []]>} : (tensor<2x4xf32>, tensor<16x4xf32>, tensor<2xi32>) -> tensor<2xf32> {
  ^bb0(%logits: tensor<20xf32>, %lse: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
    %squares = arith.mulf %logits, %logits : tensor<20xf32>
    %sum = graph.reduce sum %squares [0] : tensor<20xf32> -> tensor<f32>
    %loss = math.sqrt %sum : tensor<f32>
    graph.yield %loss : tensor<f32>
  }
  %d:2 = graph.loss_head_grad %h, %w, %t, %g {vocabulary = 20, dist.block_of = #dist.sharding<[["tp"], []]>} : (tensor<2x4xf32>, tensor<16x4xf32>, tensor<2xi32>, tensor<2xf32>) -> (tensor<2x4xf32>, tensor<16x4xf32>) {
  ^bb0(%logits: tensor<20xf32>, %lse: tensor<f32>, %target: tensor<i32>, %log_prob: tensor<f32>):
    %squares = arith.mulf %logits, %logits : tensor<20xf32>
    %sum = graph.reduce sum %squares [0] : tensor<20xf32> -> tensor<f32>
    %loss = math.sqrt %sum : tensor<f32>
    graph.yield %loss : tensor<f32>
  }
  return %p, %d#0, %d#1 : tensor<2xf32>, tensor<2x4xf32>, tensor<16x4xf32>
}
