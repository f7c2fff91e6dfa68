#pragma once

#include "runtime/device/gpu/check/Image.h"

#include <string>

namespace lfc::runtime::gpu {

/// A library call, cut down to a few tiles in an arena of its own. It keeps what steers a library:
/// types, options, the head size, the order and padding of dimensions, and the sizes' and
/// addresses' remainders. Settings such as a window are moved to where they matter at this size.
///
/// Calls of one kind give equal tasks. It is cheap to make, as it holds no tensor's contents.
class SmallCase {
public:
  explicit SmallCase(const schema::Command &call);

  /// The arena before the task, up to the workspace. Gaps between tensors hold NaN.
  Image draw() const;
  /// What is wrong with the arena after it, or nothing.
  std::string differenceOf(Image found, const Image &expected) const;

  enum class Role { Operand, Scales, Result, Unspecified };
  struct Tensor {
    const char *name;
    schema::ViewT view;
    Role role;
  };

  /// The call, after its forward pass if it is attention's backward pass.
  schema::TaskT task;
  std::vector<Tensor> tensors;
  uint64_t arenaBytes = 0;
  /// For people: "a 48 x 80 x 112 matmul from BF16 to F32, with a bias".
  std::string description;

private:
  using Shape = std::vector<int64_t>;

  void shrink(schema::GemmT &gemm);
  void shrink(schema::GroupedGemmT &gemm);
  void shrink(schema::AttentionT &attention, schema::AttentionGradT *gradient);
  void addSpans(schema::AttentionT &attention, int64_t batch, int64_t length);
  void addOrigin(schema::AttentionT &attention, int64_t batch, int64_t lead, int64_t firstHead);
  void addScales(schema::ScalesT *scales, const schema::ViewT &a, const schema::ViewT &b);

  void place(const char *name, schema::ViewT &view, Shape shape, Role role);
  schema::Range reserve(uint64_t bytes);
  template <typename Element>
  schema::Range addData(const std::vector<Element> &elements);
  /// Comes last.
  void addWorkspace(schema::Range *workspace, uint64_t bytes);
  void mention(bool applies, std::string_view option);

  uint64_t imageBytes = 0;
  /// How far rounding may take a result's element, as a share of the largest.
  double tolerance = 0;
  /// Offsets, spans and the like, each with its place.
  std::vector<std::pair<uint64_t, Image>> data;
};

} // namespace lfc::runtime::gpu
