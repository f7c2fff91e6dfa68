#pragma once

#include "runtime/device/backends/Backends.h"

#include <random>
#include <vector>

namespace lfc::test {

using Memory = std::vector<std::byte>;
using schema::ElementType;

/// Elements of a view, by their number in row-major order.
int64_t elementCount(const schema::ViewT &view);
float get(const Memory &memory, const schema::ViewT &view, int64_t element);
void set(Memory &memory, const schema::ViewT &view, int64_t element, float value);

struct GemmCase {
  int64_t m, n, k;
  bool transposeA = false, transposeB = false, bias = false, accumulate = false;
  ElementType input = ElementType::F32, output = ElementType::F32;
  /// If not 0: a batch of matmuls, with these scales. There is no addend where its scale is 0.
  int64_t batch = 0;
  float scale = 1, addendScale = 0;
};

/// a is [rows, width], and c's rows have n elements.
struct GroupedGemmCase {
  int64_t rows, width, n;
  std::vector<int32_t> offsets;
  bool transposeB = false, sumsRows = false, accumulate = false;
  ElementType input = ElementType::F32, output = ElementType::F32;
};

struct AttentionCase {
  const char *name;
  int64_t batch, sequence, heads, kvHeads, size;
  bool causal = true;
  uint64_t window = 0;
  float dropout = 0;
  ElementType type = ElementType::F32;
  uint32_t firstRow = 0;
  int64_t valueSize = size;
};

/// An artifact of one task, and the seeded contents of its arena.
class Program {
public:
  /// `padding` elements lie after each innermost row of a tensor.
  explicit Program(int64_t padding = 3);

  /// Each adds a command on fresh tensors; `addAttention` adds both passes.
  schema::GemmT &addGemm(const GemmCase &shape);
  schema::GroupedGemmT &addGroupedGemm(const GroupedGemmCase &shape);
  schema::AttentionGradT &addAttention(const AttentionCase &shape);
  /// Returns x and y of `addSine` in Kernels.cpp.
  std::pair<schema::ViewT, schema::ViewT> addSine(int64_t items);

  /// Gives the last command, which is from `addSine`, a replacement of a new kind. Each of these
  /// kernels of Kernels.cpp is a tile choice.
  schema::ReplacementT &addReplacement(const std::vector<std::string> &kernels, bool preferred);

  /// Gives the last command an extent of this size.
  void followExtent(uint32_t size);

  /// Makes it an artifact for a shipped GPU target.
  void aimAt(const std::string &target);

  schema::Range reserve(uint64_t bytes);

  /// Valid until the next call.
  const schema::Artifact &pack();
  /// Uploads `memory`, runs the task, and returns the arena.
  Memory run(runtime::Device &device) const;

  schema::ArtifactT artifact;
  Memory memory;

private:
  std::unique_ptr<schema::ViewT> addTensor(ElementType type, std::vector<int64_t> shape,
                                           int64_t rowPadding);
  template <typename Operation>
  Operation &add(Operation operation);

  int64_t padding;
  std::minstd_rand random{1}; // NOLINT(bugprone-random-generator-seed)
  flatbuffers::FlatBufferBuilder builder;
};

/// Checks that the outputs are close to those of `expected`, and that all other bytes are the same.
/// The tolerance is a share of each output's largest element.
void expectMatch(Memory found, const Memory &expected,
                 const std::vector<const schema::ViewT *> &outputs, double tolerance);

/// The message of the InputError that opening the artifact throws.
std::string refusal(const schema::Artifact &artifact);

/// Sets an environment variable for a scope.
class ScopedVariable {
public:
  ScopedVariable(const char *name, const char *value) : name(name) { setenv(name, value, 1); }
  ~ScopedVariable() { unsetenv(name); }

private:
  const char *name;
};

} // namespace lfc::test
