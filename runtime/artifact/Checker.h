// What the parts of `verifyArtifact` share.

#pragma once

#include "runtime/artifact/Mesh.h"
#include "runtime/artifact/Tables.h"

#include <fmt/core.h>

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lfc::runtime::verify {

/// Sizes saturate here, which no arena reaches, so an overflow fails the next bounds check.
constexpr uint64_t saturated = std::numeric_limits<uint64_t>::max();
constexpr uint64_t maxArenaBytes = schema::hostBase;
constexpr uint64_t maxCount = std::numeric_limits<int32_t>::max();

constexpr uint64_t add(uint64_t a, uint64_t b) { return a > saturated - b ? saturated : a + b; }
constexpr uint64_t multiply(uint64_t a, uint64_t b) {
  return b != 0 && a > saturated / b ? saturated : a * b;
}

class Checker {
public:
  Checker(const schema::Artifact &artifact, const std::string &name)
      : artifact(artifact), name(name) {}

  template <typename... Args>
  void require(bool condition, fmt::format_string<Args...> format, Args &&...args) const {
    if (!condition)
      fail(format, fmt::make_format_args(args...));
  }

  /// The message reads "WHAT INDEX of SIZE".
  void requireIndex(std::string_view what, auto index, uint64_t size) const {
    require(std::cmp_greater_equal(index, 0) && std::cmp_less(index, size), "{} {} of {}", what,
            index, size);
  }

  /// The rest need a verified mesh. This one returns the number of positions over `axes`, and adds
  /// them to `taken`, which must have none of them yet. The pipeline's is always taken.
  uint64_t verifyAxes(std::string_view what, const AxisList &axes,
                      std::vector<uint32_t> &taken) const;
  uint64_t verifyAxes(std::string_view what, const AxisList &axes) const;
  void verifyPipelineRanks(std::string_view what, const flatbuffers::Vector<uint32_t> &ranks) const;
  void verifyInArena(const schema::Program &program, std::string_view what, uint64_t offset,
                     uint64_t bytes, uint64_t alignment = 1) const;
  /// The same, but an offset from `hostBase` on is in host memory.
  void verifyInMemory(const schema::Program &program, std::string_view what, uint64_t offset,
                      uint64_t bytes, uint64_t alignment = 1) const;

  const schema::Artifact &artifact;
  const std::string &name;

  /// What is under examination, for messages.
  const schema::Task *task = nullptr;
  uint32_t command = 0;
  int64_t pipelineRank = -1;

private:
  [[noreturn]] void fail(fmt::string_view format, fmt::format_args args) const;
};

/// A checker for one program, whose rings it has verified.
class ProgramChecker : public Checker {
public:
  ProgramChecker(const Checker &checker, uint32_t index);

  /// For what a command or a transfer names, which must hold in every slot of a ring. Returns the
  /// number of slots.
  uint64_t verifyRange(std::string_view what, uint64_t offset, uint64_t bytes,
                       uint64_t alignment = 1) const;
  /// The same for an end of a copy, which may be in host memory.
  uint64_t verifyAnyRange(std::string_view what, uint64_t offset, uint64_t bytes,
                          uint64_t alignment = 1) const;
  /// Checks that this program's ranks are on the channel, and returns its number of members.
  uint64_t verifyMembership(uint32_t channel) const;

  const schema::Program &program;
};

void verifyModel(const Checker &check);
void verifyPrograms(const Checker &check);
/// That the replacements of a kind agree, in all programs. Each has been verified on its own.
void verifyReplacementKinds(const Checker &check);

void verifyLaunch(const ProgramChecker &check, const schema::Launch &launch);
void verifyReplacement(const ProgramChecker &check, const schema::Replacement &replacement);
void verifyTensorMap(const Checker &check, const schema::Kernel &kernel,
                     const schema::TensorMap &map);
void verifyGemm(const ProgramChecker &check, const schema::Gemm &gemm);
void verifyGroupedGemm(const ProgramChecker &check, const schema::GroupedGemm &gemm);
void verifyAttention(const ProgramChecker &check, const schema::Attention &attention);
void verifyAttentionGrad(const ProgramChecker &check, const schema::AttentionGrad &grad);
void verifyCollective(const ProgramChecker &check, const schema::Collective &collective);
void verifyRoutes(const ProgramChecker &check, const schema::Routes &routes);
void verifyRepeat(const ProgramChecker &check, const schema::Repeat &repeat);

} // namespace lfc::runtime::verify
