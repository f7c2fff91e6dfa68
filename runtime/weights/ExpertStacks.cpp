#include "runtime/weights/ExpertStacks.h"

#include "runtime/support/Error.h"

#include <algorithm>

namespace lfc::runtime {
namespace {

/// Which of its expert's outputs a row of a part is.
int64_t outputOf(const ExpertStack &stack, int64_t part, int64_t row) {
  return stack.order == schema::Stacking::Interleaved ? row * stack.parts + part
                                                      : part * stack.rows + row;
}

Shape shapeOf(const ExpertStack &stack, bool inputMajor) {
  int64_t experts = std::ssize(stack.matrices) / stack.parts, outputs = stack.parts * stack.rows;
  return inputMajor ? Shape{experts, stack.columns, outputs}
                    : Shape{experts, outputs, stack.columns};
}

bool isInputMajor(const ExpertStack &stack) { return stack.order != schema::Stacking::OutputMajor; }

/// Some stacks were published in the other order than transformers saves them in. Like it, this
/// goes by the shape.
bool isInputMajor(const ExpertStack &stack, const StoredTensor &stored) {
  if (stored.isMxfp4())
    return false;
  return isInputMajor(stack) ||
         (stored.shape != stack.shape() && stored.shape == shapeOf(stack, true));
}

} // namespace

Shape ExpertStack::shape() const { return shapeOf(*this, isInputMajor(*this)); }

Shape ExpertStack::shapeFor(const StoredTensor &stored) const {
  return shapeOf(*this, isInputMajor(*this, stored));
}

StoredTensor ExpertStack::matrixOf(const StoredTensor &stored, int64_t index) const {
  const bool inputMajor = isInputMajor(*this, stored);
  const int64_t part = index % parts, outputStride = inputMajor ? 1 : columns;
  StoredTensor matrix = stored;
  matrix.shape = {rows, columns};
  matrix.view = {.whole = std::make_shared<StoredTensor>(stored),
                 .first = (index - part) * rows * columns + outputOf(*this, part, 0) * outputStride,
                 .rowStride = outputOf(*this, 0, 1) * outputStride,
                 .columnStride = inputMajor ? parts * rows : 1};
  return matrix;
}

std::vector<std::shared_ptr<const ExpertStack>> expertStacks(const schema::Artifact &artifact,
                                                             const schema::Model &model) {
  if (model.stacking() == schema::Stacking::None ||
      (artifact.adapter() && &model == artifact.reference()))
    return {};
  auto require = [](bool holds, const std::string &name) {
    if (!holds)
      throw InputError("the artifact's matrices make no stack {}; compile it again", name);
  };
  std::vector<std::shared_ptr<const ExpertStack>> stacks;
  std::shared_ptr<ExpertStack> open;
  for (const schema::Parameter *parameter : *model.parameters()) {
    if (!parameter->fused_name() ||
        (artifact.adapter() && !artifact.buckets()->Get(parameter->bucket())->is_base())) {
      open.reset();
      continue;
    }
    const std::string name = parameter->fused_name()->str();
    const auto &shape = *parameter->shape();
    require(shape.size() == 2 && parameter->fused_parts() > 0, name);
    if (!open || open->name != name) {
      open = std::make_shared<ExpertStack>(
          ExpertStack{name, model.stacking(), {}, parameter->fused_parts(), shape[0], shape[1]});
      stacks.push_back(open);
    }
    require(shape[0] == open->rows && shape[1] == open->columns, name);
    open->matrices.push_back(parameter->name()->str());
  }
  for (const auto &stack : stacks)
    require(std::ssize(stack->matrices) % stack->parts == 0, stack->name);
  return stacks;
}

void Stacker::add(std::span<const float> values, const Take &take) {
  if (!isInputMajor(stack))
    return take(values);
  const int64_t outputs = stack.parts * stack.rows;
  expert.reserve(outputs * stack.columns);
  expert.insert(expert.end(), values.begin(), values.end());
  if (std::ssize(expert) < outputs * stack.columns)
    return;
  std::vector<float> band;
  for (int64_t first = 0; first < stack.columns; first += transposeBand) {
    const int64_t width = std::min(transposeBand, stack.columns - first);
    band.resize(width * outputs);
    for (int64_t row = 0; row < outputs; ++row) {
      const int64_t output = outputOf(stack, row / stack.rows, row % stack.rows);
      for (int64_t column = 0; column < width; ++column)
        band[column * outputs + output] = expert[row * stack.columns + first + column];
    }
    take(band);
  }
  expert.clear();
}

} // namespace lfc::runtime
