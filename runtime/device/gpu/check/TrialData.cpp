#include "runtime/device/gpu/check/TrialData.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

namespace lfc::runtime::gpu {
namespace {

using schema::Content, schema::ElementType;

/// After so many elements, or long lines, a tensor repeats. Both are prime, so that no tile equals
/// its neighbours.
constexpr int64_t elementPeriod = 65521, linePeriod = 251, longLineBytes = 512;

/// A view as equal lines at equal distances. Those of a dense one are its elements.
struct Lines {
  explicit Lines(const schema::ViewT &given) {
    schema::ViewT view = withAxesMerged(given);
    count = view.shape.front();
    pitch = view.strides.front() * static_cast<int64_t>(elementBytes(view.type));
  }
  bool operator==(const Lines &) const = default;

  int64_t count, pitch;
};

/// Of operands that overlap, as the slices of one tensor do, and take so many `bytes` together.
uint64_t periodOf(std::span<const schema::OperandT *const> operands, uint64_t bytes) {
  Lines lines(*operands.front()->view);
  auto repeats = [&](const schema::OperandT *operand) {
    return operand->content <= Content::Flags && Lines(*operand->view) == lines;
  };
  if (!std::ranges::all_of(operands, repeats) || std::cmp_greater(bytes, lines.count * lines.pitch))
    return bytes;
  return std::min<uint64_t>(bytes, lines.pitch *
                                       (lines.pitch < longLineBytes ? elementPeriod : linePeriod));
}

/// In the low bytes.
uint32_t drawElement(const schema::OperandT &operand, std::mt19937 &random) {
  if (operand.content != Content::Numbers)
    return operand.content == Content::Flags ? random() & 1 : random();
  if (operand.view->type == ElementType::E4M3)
    return (random() & 0x8F) | 0x30;
  auto bits = std::bit_cast<uint32_t>(
      std::lerp(operand.low, operand.high, std::uniform_real_distribution<float>()(random)));
  return operand.view->type == ElementType::BF16 ? bits >> 16 : bits;
}

/// Uneven groups. Of more than two, the second is empty.
std::vector<int32_t> drawOffsets(int64_t groups, int64_t rows, std::mt19937 &random) {
  std::vector<int64_t> ends = {0};
  for (int64_t group = 0; group < groups; ++group)
    ends.push_back(ends.back() + (group == 1 && groups > 2 ? 0 : 500 + random() % 1000));
  std::vector<int32_t> offsets(ends.size());
  std::ranges::transform(ends, offsets.begin(), [&](int64_t end) {
    return static_cast<int32_t>(end * rows / ends.back());
  });
  return offsets;
}

/// Samples of up to `longest` tokens with no gaps, most of them short, as real ones are. Adds their
/// count to `samples`.
std::vector<int32_t> drawSpans(const std::vector<int64_t> &shape, int64_t longest,
                               std::mt19937 &random, uint64_t &samples) {
  std::vector<int32_t> spans;
  for (int64_t sequence = 0; sequence < shape[0]; ++sequence)
    for (int64_t begin = 0, end = 0; begin < shape[1]; begin = end, ++samples) {
      int64_t most = std::max<int64_t>(longest >> samples % 6, 1);
      end = std::min(shape[1], begin + std::uniform_int_distribution((most + 1) / 2, most)(random));
      for (int64_t token = begin; token < end; ++token) {
        std::array words = {begin, end, static_cast<int64_t>(samples) * longest + token - begin};
        for (int64_t word = 0; word < shape[2]; ++word)
          spans.push_back(word < std::ssize(words) ? static_cast<int32_t>(words[word]) : 0);
      }
    }
  return spans;
}

std::vector<int32_t> drawIntegers(const schema::OperandT &operand, std::mt19937 &random,
                                  uint64_t &samples) {
  int64_t count = elementCountOf(*operand.view);
  auto bound = static_cast<int32_t>(operand.bound);
  if (operand.content == Content::Offsets)
    return drawOffsets(count - 1, bound, random);
  if (operand.content == Content::Spans)
    return drawSpans(operand.view->shape, bound, random, samples);
  std::vector<int32_t> values(count, bound);
  if (operand.content == Content::Indices) {
    int64_t step = bound / 3 * 2 + 1;
    while (std::gcd(step, bound) != 1)
      ++step;
    for (int64_t index = 0; index < count; ++index)
      values[index] = static_cast<int32_t>((index + 1) % bound * step % bound);
  } else if (operand.content != Content::Count) {
    // The first sequence, head, query and key.
    for (auto place = values.begin(); place != values.end(); place += 4) {
      place[0] = place[1] = 0;
      if (operand.content == Content::CacheOrigin)
        place[2] = std::uniform_int_distribution(bound / 4, bound)(random), place[3] = 0;
    }
  }
  return values;
}

} // namespace

TrialData::TrialData(const schema::Trial &trial) {
  std::vector<std::unique_ptr<schema::OperandT>> operands;
  std::vector<const schema::OperandT *> ordered;
  for (const schema::Operand *operand : *trial.operands())
    if (operand->content() != Content::Workspace)
      ordered.push_back(operands.emplace_back(operand->UnPack()).get());
  std::ranges::sort(ordered, {}, [](const auto *operand) { return operand->view->offset; });
  for (auto first = ordered.begin(), last = first; first != ordered.end(); first = last) {
    uint64_t offset = (*first)->view->offset, end = offset + 1;
    for (; last != ordered.end() && (*last)->view->offset < end; ++last)
      end = std::max(end, endOf(*(*last)->view));
    fills.push_back(
        {offset, end - offset, Image(periodOf({first, last}, end - offset), std::byte{0xff})});
  }
  for (uint32_t seed = 0; const auto &operand : operands)
    draw(*operand, ++seed,
         *std::prev(std::ranges::upper_bound(fills, operand->view->offset, {}, &Fill::offset)));
}

void TrialData::draw(const schema::OperandT &operand, uint32_t seed, Fill &fill) {
  std::mt19937 random(seed);
  schema::ViewT view = withAxesMerged(*operand.view);
  view.offset -= fill.offset;
  if (fill.pattern.size() < fill.bytes)
    view.shape.front() = std::ssize(fill.pattern) / Lines(view).pitch;
  uint64_t size = elementBytes(view.type);
  Image elements;
  if (operand.content <= Content::Flags) {
    elements.resize(std::min(elementPeriod, elementCountOf(view)) * size);
    for (uint64_t at = 0; at < elements.size(); at += size) {
      uint32_t element = drawElement(operand, random);
      std::memcpy(&elements[at], &element, size);
    }
  } else {
    std::vector<int32_t> integers = drawIntegers(operand, random, samples);
    std::span bytes = std::as_bytes(std::span(integers));
    elements.assign(bytes.begin(), bytes.end());
  }
  uint64_t next = 0;
  forEachRow(view, [&](uint64_t offset) {
    for (uint64_t end = offset + view.shape.back() * size; offset < end;) {
      uint64_t piece = std::min(end - offset, elements.size() - next);
      std::memcpy(&fill.pattern[offset], &elements[next], piece);
      offset += piece;
      next = (next + piece) % elements.size();
    }
  });
}

} // namespace lfc::runtime::gpu
