#include "runtime/generate/CacheContents.h"

#include <algorithm>

namespace lfc::runtime {
namespace {

/// To compute fewer tokens costs no more than the pass that would copy them.
constexpr size_t leastSharedTokens = 4;

size_t commonLength(std::span<const int32_t> a, std::span<const int32_t> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

} // namespace

// A sequence that is long already keeps its KV cache from one new token to the next, as in
// transformers, though its keys were computed for a shorter one.
bool CacheContents::keepsKeys(size_t sequence, const Feed &feed) const {
  auto isLong = [&](size_t length) { return static_cast<float>(length) > lengthThreshold; };
  if (!isLong(at(sequence).size()))
    return !isLong(feed.inputs.size());
  return feed.goesOn || (feed.targets.empty() && std::ranges::equal(at(sequence), feed.reusable()));
}

void CacheContents::rewindFor(std::span<const Feed> feeds) {
  for (size_t sequence = 0; sequence < feeds.size(); ++sequence) {
    const Feed &feed = feeds[sequence];
    if (feed.inputs.empty())
      continue;
    std::vector<int32_t> &tokens = at(sequence);
    size_t kept = feed.goesOn ? tokens.size() : commonLength(tokens, feed.reusable());
    bool hasForgotten = kept < tokens.size() && tokens.size() > generation.rewind_limit();
    tokens.resize(hasForgotten || !keepsKeys(sequence, feed) ? 0 : kept);
  }
}

std::vector<CacheContents::Share> CacheContents::findShares(std::span<const Feed> feeds) const {
  enum class Role { None, Source, Target };
  std::vector<Share> shares;
  std::vector<Role> roles(size());
  auto lacksSome = [&](size_t sequence) {
    return sequence < feeds.size() && !feeds[sequence].inputs.empty() &&
           feeds[sequence].reusable().size() >= at(sequence).size() + leastSharedTokens;
  };
  for (size_t target = 0; target < feeds.size(); ++target) {
    if (!lacksSome(target) || roles[target] != Role::None)
      continue;
    Share best{target, target, at(target).size() + leastSharedTokens - 1, false};
    const size_t first = target / generation.sequences() * generation.sequences();
    for (size_t source = first; source < first + generation.sequences(); ++source) {
      if (source == target || roles[source] == Role::Target)
        continue;
      bool reads = lacksSome(source);
      std::span<const int32_t> theirs = reads ? feeds[source].reusable() : at(source);
      size_t length = commonLength(theirs, feeds[target].reusable());
      if (length > best.length &&
          (length == theirs.size() || theirs.size() <= generation.rewind_limit()))
        best = {source, target, length, reads};
    }
    if (best.source != target) {
      std::tie(roles[best.source], roles[target]) = std::pair(Role::Source, Role::Target);
      shares.push_back(best);
    }
  }
  return shares;
}

} // namespace lfc::runtime
