// RUN: lfc-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<2x6x8xf32>, %w: tensor<4x1x4xf32>) {
  // expected-error @+1 {{needs [batch, sequence, channels] and [channels, 1, kernel size]}}
  %y = graph.convolution %x, %w : (tensor<2x6x8xf32>, tensor<4x1x4xf32>) -> tensor<2x6x8xf32>
  return
}

// -----

func.func @f(%x: tensor<2x6x8xf32>, %w: tensor<8x1x4xf32>, %at: tensor<6xi32>) {
  // expected-error @+1 {{needs a position for each token}}
  %y = graph.convolution %x, %w positions %at : (tensor<2x6x8xf32>, tensor<8x1x4xf32>, tensor<6xi32>) -> tensor<2x6x8xf32>
  return
}

// -----

!keys = tensor<1x6x2x5xf32>
func.func @f(%k: !keys, %v: tensor<1x6x3x4xf32>, %a: tensor<1x6x3xf32>) {
  // expected-error @+1 {{needs a query and a key for each token and group of heads}}
  %y = graph.scan %k, %k, %v, %a {chunk = 4} : (!keys, !keys, tensor<1x6x3x4xf32>, tensor<1x6x3xf32>) -> tensor<1x6x3x4xf32>
  return
}

// -----

!all = tensor<1x6x2x5xf32>
func.func @f(%x: !all, %a: tensor<1x6xf32>) {
  // expected-error @+1 {{needs a decay for each token and head}}
  %y = graph.scan %x, %x, %x, %a {chunk = 4} : (!all, !all, !all, tensor<1x6xf32>) -> !all
  return
}

// -----

!all = tensor<1x6x2x5xf32>
func.func @f(%x: !all, %a: tensor<1x6x2xf32>) {
  // expected-error @+1 {{needs a chunk of one token or more}}
  %y = graph.scan %x, %x, %x, %a {chunk = 0} : (!all, !all, !all, tensor<1x6x2xf32>) -> !all
  return
}

// -----

!all = tensor<1x6x2x5xf32>
func.func @f(%x: !all, %a: tensor<1x6x2xf32>, %state: tensor<1x2x5x5xf32>) {
  // expected-error @+1 {{must both take and give a state of shape [1, 2, 5, 5]}}
  %y = graph.scan %x, %x, %x, %a from %state {chunk = 6} : (!all, !all, !all, tensor<1x6x2xf32>, tensor<1x2x5x5xf32>) -> !all
  return
}

// -----

!all = tensor<1x6x2x5xf32>
func.func @f(%x: !all, %a: tensor<1x6x2xf32>, %state: tensor<1x2x5x5xf32>) {
  // expected-error @+1 {{can go on from a state only in one chunk}}
  %y, %next = graph.scan %x, %x, %x, %a from %state {chunk = 4} : (!all, !all, !all, tensor<1x6x2xf32>, tensor<1x2x5x5xf32>) -> (!all, tensor<1x2x5x5xf32>)
  return
}

// -----

// expected-error @+1 {{steps needs 3 bounds, but has 2}}
module attributes {test.draw = #graph.draw<distribution = steps, bounds = [0.1, 0.2]>} {}

// -----

!all = tensor<1x6x2x5xf32>
!each = tensor<1x6x2xf32>
func.func @f(%x: !all, %a: !each) {
  // expected-error @+1 {{needs no scales, or a step and a skip for each token and head}}
  %y = graph.scan %x, %x, %x, %a scales %a {chunk = 4} : (!all, !all, !all, !each, !each) -> !all
  return
}

// -----

!all = tensor<1x6x2x5xf32>
!each = tensor<1x6x2xf32>
func.func @f(%x: !all, %a: !each) {
  // expected-error @+1 {{needs outputs or gradients like}}
  %d:4 = graph.scan_grad %x, %x, %x, %a, %x scales %a, %a {chunk = 4}
      : (!all, !all, !all, !each, !all, !each, !each) -> (!all, !all, !all, !each)
  return
}

// -----

!all = tensor<2x6x2x5xf32>
!each = tensor<2x6x2xf32>
func.func @f(%x: !all, %a: !each, %n: tensor<i32>) {
  // expected-error @+1 {{can take a count only as a scalar, and for one sequence}}
  %y = graph.scan %x, %x, %x, %a count %n {chunk = 4} : (!all, !all, !all, !each, tensor<i32>) -> !all
  return
}

// -----

!all = tensor<1x6x2x5xf32>
!heads = tensor<1x6x2xf32>
!other = tensor<1x6x3x5xf32>
func.func @f(%x: !all, %g: !heads, %k: !other) {
  // expected-error @+1 {{needs a query and a key for each token and group of heads}}
  %y = graph.delta_rule %k, %k, %x, %g, %g {chunk = 4}
      : (!other, !other, !all, !heads, !heads) -> !all
  return
}

// -----

!all = tensor<1x6x2x5xf32>
!heads = tensor<1x6x2xf32>
func.func @f(%x: !all, %g: !heads) {
  // expected-error @+1 {{needs a beta for each token and head}}
  %y = graph.delta_rule %x, %x, %x, %g, %x {chunk = 4}
      : (!all, !all, !all, !heads, !all) -> !all
  return
}

// -----

!all = tensor<1x6x2x5xf32>
!heads = tensor<1x6x2xf32>
!other = tensor<1x6x3x5xf32>
func.func @f(%x: !all, %g: !heads, %k: !other) {
  // expected-error @+1 {{or for each channel of its key too}}
  %y = graph.delta_rule %x, %x, %x, %k, %g {chunk = 4}
      : (!all, !all, !all, !other, !heads) -> !all
  return
}

// -----

!all = tensor<1x6x2x5xf32>
!heads = tensor<1x6x2xf32>
func.func @f(%x: !all, %g: !heads) {
  // expected-error @+1 {{needs a chunk that is a power of two from 2 on, but has 6}}
  %y = graph.delta_rule %x, %x, %x, %g, %g {chunk = 6}
      : (!all, !all, !all, !heads, !heads) -> !all
  return
}

// -----

!all = tensor<1x6x2x5xf32>
!heads = tensor<1x6x2xf32>
!state = tensor<1x2x5x5xf32>
func.func @f(%x: !all, %g: !heads, %s: !state) {
  // expected-error @+1 {{must both take and give a state of shape [1, 2, 5, 5]}}
  %y = graph.delta_rule %x, %x, %x, %g, %g from %s {chunk = 4}
      : (!all, !all, !all, !heads, !heads, !state) -> !all
  return
}

// -----

!all = tensor<1x6x2x5xf32>
!heads = tensor<1x6x2xf32>
!state = tensor<1x2x5x5xf32>
func.func @f(%x: !all, %g: !heads, %s: !state, %at: tensor<1x6xi32>) {
  // expected-error @+1 {{can go on from a state only without positions}}
  %y:2 = graph.delta_rule %x, %x, %x, %g, %g positions %at from %s {chunk = 4}
      : (!all, !all, !all, !heads, !heads, tensor<1x6xi32>, !state) -> (!all, !state)
  return
}
