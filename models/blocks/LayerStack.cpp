#include "models/blocks/LayerStack.h"

namespace lfc::models {

LayerStack::LayerStack(ModelBuilder &b, Config &config, StackSettings defaults)
    : StackSettings(std::move(defaults)), b(b), config(config) {
  hidden = config.width(keys.hidden, hidden);
  depth = config.integer(keys.depth, depth, 1, Config::deepest);
  stddev = config.positive("initializer_range", stddev);
  norm.epsilon = config.positive(keys.epsilon, norm.epsilon);
  layers.resize(depth);
}

void LayerStack::assign(Layer layer, llvm::function_ref<bool(int64_t)> where) {
  for (int64_t index : llvm::seq(depth))
    if (!where || where(index))
      layers[index] = layer;
}

Tensor LayerStack::run(Tensor x) const {
  x = boundary(b, x, residual.exact);
  b.layer = b.layer.value_or(-1) + 1;
  for (int64_t index = 0; index < depth; ++index, ++*b.layer)
    x = runLayer(base + prefix + std::to_string(index), x, index);
  return x;
}

Tensor LayerStack::runLayer(const std::string &name, Tensor x, int64_t index) const {
  auto add = [&](Block *block, const Names &names) {
    if (!block)
      return;
    auto [input, addToStream] = connect ? connect(name + names.connection, x) : Connection{x};
    Tensor normed = names.preNorm.empty() ? input : norm(b, name + names.preNorm, input);
    Tensor y = block->forward(name + block->module, normed, index);
    if (!names.postNorm.empty())
      y = norm(b, name + names.postNorm, y);
    y = dropout(b, name + block->module + names.dropout, y, residual.dropout) * residual.scale;
    x = addToStream ? addToStream(y) : (residual.addsToNormed ? normed : x) + y;
    x = boundary(b, x, residual.exact);
  };
  add(layers[index].mixer, mixer);
  add(layers[index].feedForward, feedForward);
  Tensor changed = afterLayer ? afterLayer(name, x, index) : x;
  return changed == x ? x : boundary(b, changed, residual.exact);
}

} // namespace lfc::models
