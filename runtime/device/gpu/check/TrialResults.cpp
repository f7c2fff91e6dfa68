#include "runtime/device/gpu/check/TrialResults.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

namespace lfc::runtime::gpu {
namespace {

using schema::Content, schema::Effect, schema::ElementType;

constexpr uint64_t marginBytes = 256, pageBytes = 1024;
/// Of a result, which up to 256 MiB meets each tile of 128 rows; and of what is only read.
constexpr uint64_t resultBytes = 4 << 20, inputBytes = 128 << 10;

/// One page in so many is read. The number has no small factor, and tensors' sizes have little
/// else, so the pages fall on all columns and on all rows of a tile.
uint64_t pageStrideFor(const schema::OperandT &operand) {
  uint64_t sampledBytes = operand.effect == Effect::Unchanged ? inputBytes : resultBytes;
  uint64_t stride = (endOf(*operand.view) - operand.view->offset) / sampledBytes + 1;
  while (std::gcd(stride, 2 * 3 * 5 * 7) != 1)
    ++stride;
  return operand.effect == Effect::Unordered ? 1 : stride;
}

bool isRounded(const schema::OperandT &operand) {
  return operand.content == Content::Numbers &&
         (operand.effect == Effect::Result || operand.effect == Effect::Unordered);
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
  void add(float found, float expected, uint64_t element) {
    ++count;
    if (!std::isfinite(expected))
      return;
    double error = std::isnan(found) ? INFINITY : std::abs(double{found} - expected);
    if (error > worst)
      worst = error, place = element, worstFound = found, worstExpected = expected;
    largest = std::max<double>(largest, std::abs(expected));
    squares += double{expected} * expected;
    squaredErrors += error * error;
    ++finite;
  }

  int64_t count = 0, finite = 0;
  uint64_t place = 0;
  double largest = 0, worst = 0, squares = 0, squaredErrors = 0;
  float worstFound = 0, worstExpected = 0;
};

} // namespace

TrialResults::TrialResults(const schema::Trial &trial, uint64_t arenaBytes)
    : tolerance(trial.tolerance()) {
  std::vector<uint64_t> stops = {arenaBytes};
  for (const schema::Operand *operand : *trial.operands())
    if (operand->content() == Content::Workspace)
      stops.push_back(operand->view()->offset());
    else
      operand->UnPackTo(&operands.emplace_back().given);
  std::ranges::sort(stops);

  std::vector<std::pair<uint64_t, uint64_t>> ranges;
  for (const Operand &operand : operands) {
    uint64_t begin = operand.given.view->offset, end = endOf(*operand.given.view);
    uint64_t step = pageStrideFor(operand.given) * pageBytes;
    for (uint64_t page = begin / pageBytes * pageBytes; page < end; page += step)
      ranges.emplace_back(std::max(page, begin), std::min(page + pageBytes, end));
    ranges.emplace_back(end - std::min(end - begin, pageBytes),
                        std::min(end + marginBytes, *std::ranges::lower_bound(stops, end)));
  }
  std::ranges::sort(ranges);
  for (auto [begin, end] : ranges) {
    if (parts.empty() || begin > parts.back().arenaOffset + parts.back().bytes)
      parts.push_back({begin, parts.empty() ? 0 : imageBytes(), 0});
    Part &part = parts.back();
    part.bytes = std::max(part.bytes, end - part.arenaOffset);
  }
  for (Operand &operand : operands)
    if (operand.given.effect != Effect::Unchanged)
      operand.runs = runsOf(withAxesMerged(*operand.given.view));
}

std::vector<TrialResults::Run> TrialResults::runsOf(const schema::ViewT &view) const {
  std::vector<Run> runs;
  uint64_t size = elementBytes(view.type), first = 0;
  auto endOfPart = [](const Part &part) { return part.arenaOffset + part.bytes; };
  forEachRow(view, [&](uint64_t begin) {
    uint64_t end = begin + view.shape.back() * size;
    for (auto part = std::ranges::upper_bound(parts, begin, {}, endOfPart);
         part != parts.end() && part->arenaOffset < end; ++part) {
      uint64_t from = std::max(begin, part->arenaOffset);
      runs.push_back({part->imageOffset + from - part->arenaOffset,
                      std::min(end, endOfPart(*part)) - from, first + (from - begin) / size});
    }
    first += view.shape.back();
  });
  return runs;
}

std::string TrialResults::differenceIn(const Operand &operand, const Image &found,
                                       const Image &expected) const {
  const schema::ViewT &view = *operand.given.view;
  uint64_t size = elementBytes(view.type), count = 0;
  for (const Run &run : operand.runs)
    count += run.bytes / size;
  // Where a block's largest value is nearly at a limit, it may get either of two FP8 scales. The
  // scale then differs by a factor of two, and so does each of the block's values.
  bool mayRescale = view.type != ElementType::BF16 && std::ranges::any_of(operands, [](auto &own) {
                      return own.given.view->type == ElementType::E4M3 && isRounded(own.given);
                    });
  auto mayDouble = static_cast<int64_t>(mayRescale ? count / 16 : 0);
  Errors errors;
  std::array<std::vector<float>, 2> unordered;
  for (const Run &run : operand.runs)
    for (uint64_t index = 0; index < run.bytes / size; ++index) {
      float own = numberAt(&found[run.imageOffset + index * size], view.type);
      float plain = numberAt(&expected[run.imageOffset + index * size], view.type);
      if (operand.given.effect == Effect::Unordered) {
        unordered[0].push_back(std::isnan(own) ? INFINITY : own);
        unordered[1].push_back(std::isnan(plain) ? INFINITY : plain);
        continue;
      }
      if (float ratio = mayDouble > 0 ? std::max(own / plain, plain / own) : 1;
          ratio > 1.5F && ratio < 2.5F)
        own = plain, --mayDouble;
      errors.add(own, plain, run.element + index);
    }
  std::ranges::for_each(unordered, std::ranges::sort);
  for (size_t index = 0; index < unordered[0].size(); ++index)
    errors.add(unordered[0][index], unordered[1][index], index);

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

std::string TrialResults::differenceOf(Image found, const Image &expected) const {
  for (const Operand &operand : operands)
    if (isRounded(operand.given))
      if (std::string difference = differenceIn(operand, found, expected); !difference.empty())
        return difference;
  for (const auto &[given, runs] : operands)
    if (isRounded(given) || given.effect == Effect::Undefined)
      for (const Run &run : runs)
        std::memcpy(&found[run.imageOffset], &expected[run.imageOffset], run.bytes);
  return std::memcmp(found.data(), expected.data(), found.size()) == 0
             ? ""
             : "it wrote outside its results, or a wrong integer";
}

} // namespace lfc::runtime::gpu
