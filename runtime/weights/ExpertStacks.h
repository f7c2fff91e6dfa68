// Some models' files hold all of a layer's experts as one tensor, a *stack*. A program still has a
// parameter for each matrix, so only reading and writing files concern stacks.

#pragma once

#include "runtime/artifact/Artifact_generated.h"
#include "runtime/weights/Safetensors.h"

#include <functional>

namespace lfc::runtime {

struct ExpertStack {
  std::string name;
  schema::Stacking order = schema::Stacking::OutputMajor;
  /// Expert by expert. Each expert has `parts` of them, all of `rows` outputs and `columns` inputs.
  std::vector<std::string> matrices;
  int64_t parts = 1, rows = 0, columns = 0;

  /// As lfc writes it.
  Shape shape() const;
  /// What `stored` must have to be this stack. MXFP4 is never input-major.
  Shape shapeFor(const StoredTensor &stored) const;
  /// A view of one matrix of `stored`, which has that shape.
  StoredTensor matrixOf(const StoredTensor &stored, int64_t index) const;
};

/// None unless the model has a `stacking`. Throws InputError if its matrices make no stacks.
std::vector<std::shared_ptr<const ExpertStack>> expertStacks(const schema::Artifact &artifact,
                                                             const schema::Model &model);

/// Turns the values of a stack's matrices, one after another, into those of the stack. It holds
/// one expert's at most.
class Stacker {
public:
  using Take = std::function<void(std::span<const float>)>;

  explicit Stacker(const ExpertStack &stack) : stack(stack) {}
  /// `values` lie within one matrix.
  void add(std::span<const float> values, const Take &take);

private:
  const ExpertStack &stack;
  std::vector<float> expert;
};

} // namespace lfc::runtime
