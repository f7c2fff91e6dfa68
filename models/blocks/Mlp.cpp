#include "models/blocks/Mlp.h"

namespace lfc::models {

Mlp::Mlp(const LayerStack &stack, MlpSettings defaults)
    : Block(stack, defaults.module), settings(std::move(defaults)),
      activation(readActivation(stack.config, settings.keys.activation, settings.activation)) {
  settings.width = stack.config.width(settings.keys.width, settings.width);
}

Tensor Mlp::forward(const std::string &name, Tensor x, int64_t /*layer*/) {
  using enum MlpSettings::Form;
  const MlpSettings &s = settings;
  auto widen = [&](const std::string &part, int64_t count) {
    return linear(b, name + part, x, "hidden", {"intermediate", count * s.width},
                  {stack.stddev, s.bias, s.inputMajor});
  };
  llvm::SmallVector<Tensor, 3> parts;
  if (s.form == Gated)
    parts = {widen(s.gate, 1), widen(s.up, 1)};
  else
    parts = s.form == Fused ? widen(s.up, 2).splitEvenly(2, 2) : decltype(parts){widen(s.up, 1)};
  b.setName(name + s.act);
  if (s.limit) {
    Tensor most = parts[0].filled(*s.limit);
    parts = {atMost(parts[0], most), atMost(atLeast(parts[1], -*s.limit), most)};
  }
  Tensor y = activate(activation, parts[0]);
  return linear(b, name + s.down, s.form == Plain ? y : y * parts[1], "intermediate",
                {"hidden", stack.hidden},
                {s.outputStddev.value_or(stack.stddev), s.bias, s.inputMajor});
}

} // namespace lfc::models
