#include "runtime/device/gpu/check/TrialData.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <span>

namespace lfc::runtime::gpu {
namespace {

using schema::Content, schema::Effect, schema::ElementType;

constexpr uint64_t marginBytes = 256;
/// Tensors are large, so they repeat so many elements. As that is prime, no tile equals another.
constexpr int64_t period = 65521;

uint64_t endOf(const schema::ViewT &view) {
  int64_t last = 0;
  for (size_t axis = 0; axis < view.shape.size(); ++axis)
    last += (view.shape[axis] - 1) * view.strides[axis];
  return view.offset + (last + 1) * elementBytes(view.type);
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

/// Samples of a quarter to all of `longest` tokens, with no gaps. Adds their count to `samples`.
std::vector<int32_t> drawSpans(const std::vector<int64_t> &shape, int64_t longest,
                               std::mt19937 &random, uint64_t &samples) {
  std::vector<int32_t> spans;
  for (int64_t sequence = 0; sequence < shape[0]; ++sequence)
    for (int64_t begin = 0, end = 0; begin < shape[1]; begin = end, ++samples) {
      end = std::min(shape[1], begin + std::uniform_int_distribution<int64_t>((longest + 3) / 4,
                                                                              longest)(random));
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

float numberAt(const std::byte *element, ElementType type) {
  if (type == ElementType::E4M3) {
    auto code = static_cast<int>(*element);
    int exponent = code >> 3 & 15;
    float size = std::ldexp(static_cast<float>((code & 7) + (exponent > 0 ? 8 : 0)),
                            std::max(exponent, 1) - 10);
    return (code & 0x80) != 0 ? -size : size;
  }
  uint32_t bits = 0;
  if (type == ElementType::F32)
    std::memcpy(&bits, element, sizeof bits);
  else
    bits = static_cast<uint32_t>(element[0]) << 16 | static_cast<uint32_t>(element[1]) << 24;
  return std::bit_cast<float>(bits);
}

/// The worst element shows a wrong tile among large values, and the mean a small error in all.
struct Errors {
  void add(float found, float expected) {
    ++count;
    if (!std::isfinite(expected))
      return;
    double error = std::isnan(found) ? INFINITY : std::abs(double{found} - expected);
    if (error > worst)
      worst = error, place = count - 1, worstFound = found, worstExpected = expected;
    largest = std::max<double>(largest, std::abs(expected));
    squares += double{expected} * expected;
    squaredErrors += error * error;
    ++finite;
  }

  int64_t count = 0, finite = 0, place = 0;
  double largest = 0, worst = 0, squares = 0, squaredErrors = 0;
  float worstFound = 0, worstExpected = 0;
};

} // namespace

TrialData::TrialData(const schema::Trial &trial, uint64_t arenaBytes)
    : tolerance(trial.tolerance()) {
  std::vector<uint64_t> stops = {arenaBytes};
  std::vector<schema::ViewT *> views;
  for (const schema::Operand *operand : *trial.operands())
    if (operand->content() == Content::Workspace)
      stops.push_back(operand->view()->offset());
    else
      views.push_back(operands.emplace_back(operand->UnPack())->view.get());
  std::ranges::sort(stops);
  std::ranges::sort(views, {}, &schema::ViewT::offset);
  uint64_t imageBytes = 0;
  for (schema::ViewT *view : views) {
    uint64_t end = endOf(*view);
    end = std::min(end + marginBytes, *std::ranges::lower_bound(stops, end));
    if (parts.empty() || view->offset > parts.back().arenaOffset + parts.back().bytes)
      parts.push_back({view->offset, imageBytes, 0});
    Part &part = parts.back();
    part.bytes = std::max(part.bytes, end - part.arenaOffset);
    imageBytes = part.imageOffset + part.bytes;
    view->offset += part.imageOffset - part.arenaOffset;
  }
  start.assign(imageBytes, std::byte{0xff});
  for (uint32_t index = 0; index < operands.size(); ++index)
    draw(*operands[index], index + 1);
}

void TrialData::draw(const schema::OperandT &operand, uint32_t seed) {
  std::mt19937 random(seed);
  const schema::ViewT &view = *operand.view;
  uint64_t size = elementBytes(view.type);
  Image pattern;
  if (operand.content <= Content::Flags) {
    pattern.resize(std::min(period, elementCountOf(view)) * size);
    for (uint64_t at = 0; at < pattern.size(); at += size) {
      uint32_t element = drawElement(operand, random);
      std::memcpy(&pattern[at], &element, size);
    }
  } else {
    std::vector<int32_t> integers = drawIntegers(operand, random, samples);
    std::span bytes = std::as_bytes(std::span(integers));
    pattern.assign(bytes.begin(), bytes.end());
  }
  uint64_t next = 0;
  forEachRow(view, [&](uint64_t offset) {
    for (uint64_t end = offset + view.shape.back() * size; offset < end;) {
      uint64_t piece = std::min(end - offset, pattern.size() - next);
      std::memcpy(&start[offset], &pattern[next], piece);
      offset += piece;
      next = (next + piece) % pattern.size();
    }
  });
}

std::string TrialData::differenceIn(const schema::OperandT &operand, const Image &found,
                                    const Image &expected) const {
  const schema::ViewT &view = *operand.view;
  uint64_t size = elementBytes(view.type);
  // Where a block's largest value is nearly at a limit, it may get either of two FP8 scales. The
  // scale then differs by a factor of two, and so does each of the block's values.
  bool mayRescale = view.type != ElementType::BF16 && std::ranges::any_of(operands, [](auto &own) {
                      return own->view->type == ElementType::E4M3 &&
                             own->content == Content::Numbers && own->effect == Effect::Result;
                    });
  int64_t mayDouble = mayRescale ? elementCountOf(view) / 16 : 0;
  Errors errors;
  std::array<std::vector<float>, 2> unordered;
  forEachRow(view, [&](uint64_t offset) {
    for (uint64_t end = offset + view.shape.back() * size; offset < end; offset += size) {
      float own = numberAt(&found[offset], view.type);
      float plain = numberAt(&expected[offset], view.type);
      if (operand.effect == Effect::Result) {
        float ratio = std::max(own / plain, plain / own);
        if (ratio > 1.5F && ratio < 2.5F && mayDouble-- > 0)
          own = plain;
        errors.add(own, plain);
        continue;
      }
      unordered[0].push_back(std::isnan(own) ? INFINITY : own);
      unordered[1].push_back(std::isnan(plain) ? INFINITY : plain);
    }
  });
  std::ranges::for_each(unordered, std::ranges::sort);
  for (size_t index = 0; index < unordered[0].size(); ++index)
    errors.add(unordered[0][index], unordered[1][index]);

  // A value near the middle between two of FP8's may be rounded to either.
  double share = view.type == ElementType::E4M3 ? 0.125 : tolerance;
  std::string name =
      fmt::format("its {} {} result", fmt::join(view.shape, " x "), EnumNameElementType(view.type));
  if (2 * errors.finite < errors.count)
    return fmt::format("{} cannot be checked, as most of the reference is not finite", name);
  if (errors.worst > share * errors.largest)
    return fmt::format("element {} of {} is {:g} and should be {:g}, where rounding explains "
                       "{:.2g} at most",
                       errors.place, name, errors.worstFound, errors.worstExpected,
                       share * errors.largest);
  if (errors.squaredErrors > share * share * errors.squares)
    return fmt::format("{} is off by {:.2g} of its norm, where rounding explains {:.2g} at most",
                       name, std::sqrt(errors.squaredErrors / errors.squares), share);
  return "";
}

std::string TrialData::differenceOf(Image found, const Image &expected) const {
  auto isRounded = [](const schema::OperandT &operand) {
    return operand.content == Content::Numbers &&
           (operand.effect == Effect::Result || operand.effect == Effect::Unordered);
  };
  for (const auto &operand : operands)
    if (isRounded(*operand))
      if (std::string difference = differenceIn(*operand, found, expected); !difference.empty())
        return difference;
  for (const auto &operand : operands)
    if (const schema::ViewT &view = *operand->view;
        isRounded(*operand) || operand->effect == Effect::Undefined)
      forEachRow(view, [&, bytes = view.shape.back() * elementBytes(view.type)](uint64_t offset) {
        std::memcpy(&found[offset], &expected[offset], bytes);
      });
  return std::memcmp(found.data(), expected.data(), found.size()) == 0
             ? ""
             : "it wrote outside its results, or a wrong integer";
}

} // namespace lfc::runtime::gpu
