// RUN: %toy-opt %s --verify-rules --verify-diagnostics

func.func @train(%x: tensor<4xf32>) {
  // expected-error @+1 {{'toy.costless' op cannot be part of a model, since it does not implement CostOpInterface}}
  %y = toy.costless %x : tensor<4xf32>
  return
}
