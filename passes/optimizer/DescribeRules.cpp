#include "passes/optimizer/DescribeRules.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/xxhash.h"

#include <charconv>

namespace lfc {
namespace {

std::string shortest(double value) {
  std::array<char, 32> digits = {};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}

} // namespace

std::string describe(const GroupRule &rule) {
  std::string text = "{match: \"" + rule.match + "\"";
  if (!rule.name.empty())
    text += ", name: " + rule.name;
  if (rule.lrScale != 1)
    text += ", lr_scale: " + shortest(rule.lrScale);
  if (rule.weightDecay)
    text += ", weight_decay: " + shortest(*rule.weightDecay);
  if (!rule.color.empty())
    text += ", color: " + rule.color;
  if (const auto *split = std::get_if<SplitSlices>(&rule.slice)) {
    text += split->alongInputs ? ", slice: {split: in, " : ", slice: {split: out, ";
    text += split->sizes.empty()
                ? llvm::formatv("parts: {0}}", split->parts).str()
                : llvm::formatv("sizes: [{0}]}", llvm::iterator_range(split->sizes)).str();
  } else if (const auto *offered = std::get_if<OfferedSlices>(&rule.slice)) {
    text += ", slice: " + offered->title;
  } else if (const auto *written = std::get_if<WrittenSlices>(&rule.slice)) {
    text += ", slice: {function: " + written->function +
            ", digest: " + llvm::utohexstr(llvm::xxh3_64bits(written->source), true) + "}";
  }
  return text + "}";
}

std::string describe(const std::vector<GroupRule> &rules) {
  auto each = llvm::map_range(rules, [](const GroupRule &rule) { return describe(rule); });
  return "[" + llvm::join(each, ", ") + "]";
}

std::string describe(const MuonSettings &muon) {
  const auto &[momentum, nesterov, steps, coefficients, matmulType, scale] = muon;
  return llvm::formatv("{{momentum: {0}, nesterov: {1}, ns_steps: {2}, ns_coefficients: {3}, "
                       "ns_matmul_dtype: {4}, scale: {5}}",
                       shortest(momentum), nesterov, steps, coefficients, matmulType, scale);
}

} // namespace lfc
