// RUN: lfc-opt %s --verify-model
// DEFINE: %{refuse} = not lfc-opt --verify-model 2>&1 | FileCheck %s --check-prefix

// RUN: sed 's/attributes {graph.model.*}/ /' %s | %{refuse}=FACTS
// FACTS: error: 'builtin.module' op needs the attribute graph.model
// RUN: sed 's/vocabulary = 4/vocabulary = "4"/' %s | %{refuse}=TYPE
// TYPE: error: {{.*}} graph.model.vocabulary = "4", which must be an i64
// RUN: sed 's/base_prefix/prefix/' %s | %{refuse}=KEY
// KEY: error: {{.*}} no keys but vocabulary, base_prefix,
// RUN: sed 's/vocabulary = 4/vocabulary = 5/' %s | %{refuse}=TABLE
// TABLE: error: {{.*}} has 4 entries, but graph.model has a vocabulary of 5
// RUN: sed 's/name = "table"/name = "other"/' %s | %{refuse}=SEGMENT
// SEGMENT: error: {{.*}} one segment with its own name and shape
// RUN: sed 's/@evaluate/@test/' %s | %{refuse}=ENTRY
// ENTRY: error: {{.*}} has no func.func @evaluate
// RUN: sed '/graph.minimize/d' %s | %{refuse}=OBJECTIVE
// OBJECTIVE: error: {{.*}} needs a graph.minimize if it is @train
// RUN: sed 's/input "targets"/input "labels"/' %s | %{refuse}=INPUT
// INPUT: error: {{.*}} has the name "labels", but it must be one of: tokens, targets,
// RUN: sed 's/input "targets"/input "row_count"/' %s | %{refuse}=SHAPE
// SHAPE: error: {{.*}} but row_count is 'tensor<f32>'
// RUN: sed 's/"zero" per "row_count"/"zero"/' %s | %{refuse}=OUTPUT
// OUTPUT: error: {{.*}} has the unknown output "zero"
// RUN: sed 's/per "row_count"/per "steps"/' %s | %{refuse}=DIVISOR
// DIVISOR: error: {{.*}} has the divisor "steps"
// RUN: sed 's/dense<1.0> : tensor<2xf32>/dense<1.0> : tensor<2xf64>/' %s | %{refuse}=WIDE
// WIDE: error: {{.*}} needs a tensor of f32, i32 or i1 with static sizes
// RUN: sed 's/dense<1.0>/dense<[1.0, 2.0]>/' %s | %{refuse}=SPLAT
// SPLAT: error: {{.*}} other constants are a graph.table
// RUN: sed 's/graph.layer = 0/graph.phase = "recompute"/' %s | %{refuse}=PHASE
// PHASE: error: {{.*}} is no part of a forward pass

module attributes {graph.model = {base_prefix = "model.", vocabulary = 4}} {
  graph.parameter @table : tensor<4x2xf32> ["vocabulary", "hidden"] [#graph.segment<name = "table", shape = [4, 2], mean = 0.0 : f32, deviation = 0.02 : f32>]
  func.func @train() attributes {graph.batch = #graph.batch<sequence = 3>} {
    %tokens = graph.input "tokens" : tensor<1x3xi32>
    %targets = graph.input "targets" : tensor<1x3xi32>
    %ones = arith.constant {graph.layer = 0} dense<1.0> : tensor<2xf32>
    %loss = arith.constant dense<0.0> : tensor<f32>
    graph.report "loss" per "target_count", %loss : tensor<f32>
    graph.report "zero" per "row_count", %loss : tensor<f32>
    graph.minimize %loss : tensor<f32>
    return
  }
  func.func @evaluate() attributes {graph.batch = #graph.batch<sequence = 3>} {
    %tokens = graph.input "tokens" : tensor<1x3xi32>
    %loss = arith.constant dense<0.0> : tensor<f32>
    graph.report "loss" per "target_count", %loss : tensor<f32>
    return
  }
}
