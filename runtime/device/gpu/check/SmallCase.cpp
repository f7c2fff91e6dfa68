#include "runtime/device/gpu/check/SmallCase.h"

#include "runtime/artifact/Scales.h"
#include "runtime/artifact/Workspace.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <span>
#include <utility>

namespace lfc::runtime::gpu {
namespace {

using schema::ElementType;

/// Sums in f32 differ only by their order, which is far less than TF32 would lose. The coarser
/// bound is two units in bf16's last place; FP8's tensor cores also keep fewer bits than f32.
/// Attention rounds its probabilities and their gradients to bf16 as well.
constexpr double f32Tolerance = 1e-4, roundedTolerance = 0x1p-6, attentionTolerance = 0x1p-5;

/// Operands are uniform from minus this to this.
constexpr float amplitude = 2;

/// About `base`, with the same remainder, and never more than it was.
int64_t shrunk(int64_t size, int64_t base, int64_t unit) {
  return std::min(size, base + size % unit);
}

/// Strides for a smaller shape. Dimensions keep their order in memory, and one that was padded
/// stays so, with the same alignment.
std::vector<int64_t> stridesFor(const schema::ViewT &view, const std::vector<int64_t> &shape) {
  std::vector<size_t> axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, {},
                    [&](size_t axis) { return std::pair(view.strides[axis], axes.size() - axis); });
  std::vector<int64_t> strides(shape.size());
  int64_t oldReach = 1, reach = 1;
  for (size_t axis : axes) {
    strides[axis] = reach + shrunk(std::max<int64_t>(view.strides[axis] - oldReach, 0), 64, 16);
    oldReach = std::max(oldReach, view.strides[axis] * view.shape[axis]);
    reach = strides[axis] * shape[axis];
  }
  return strides;
}

double toleranceFor(const schema::ViewT &operand, const schema::ViewT &result) {
  return operand.type == ElementType::E4M3 || result.type == ElementType::BF16 ? roundedTolerance
                                                                               : f32Tolerance;
}

std::string typesOf(const schema::ViewT &operand, const schema::ViewT &result) {
  return fmt::format("from {} to {}", schema::EnumNameElementType(operand.type),
                     schema::EnumNameElementType(result.type));
}

} // namespace

SmallCase::SmallCase(const schema::Command &call) {
  task.name = "check";
  auto own = std::make_unique<schema::CommandT>();
  own->operation = std::move(std::unique_ptr<schema::CommandT>(call.UnPack())->operation);
  if (schema::GemmT *gemm = own->operation.AsGemm()) {
    shrink(*gemm);
  } else if (schema::GroupedGemmT *grouped = own->operation.AsGroupedGemm()) {
    shrink(*grouped);
  } else if (schema::AttentionT *attention = own->operation.AsAttention()) {
    shrink(*attention, nullptr);
  } else {
    schema::AttentionGradT *gradient = own->operation.AsAttentionGrad();
    shrink(*gradient->forward, gradient);
    task.commands.emplace_back(std::make_unique<schema::CommandT>())
        ->operation.Set(schema::AttentionT(*gradient->forward));
  }
  task.commands.push_back(std::move(own));
}

void SmallCase::shrink(schema::GemmT &gemm) {
  auto small = [&](int64_t size, int64_t base, int64_t scaledBase) {
    return gemm.scales ? shrunk(size, scaledBase, schema::scaleBlock) : shrunk(size, base, 16);
  };
  int64_t m = small(gemm.c->shape.end()[-2], 48, 128), n = small(gemm.c->shape.back(), 80, 256);
  int64_t k = small(gemm.a->shape.end()[gemm.transpose_a ? -2 : -1], 112, 256);
  bool isBatch = gemm.c->shape.size() == 3;
  auto matrices = [&](int64_t rows, int64_t columns, bool isTransposed = false) {
    Shape shape = isTransposed ? Shape{columns, rows} : Shape{rows, columns};
    if (isBatch)
      shape.insert(shape.begin(), std::min<int64_t>(gemm.c->shape.front(), 3));
    return shape;
  };
  bool addsInPlace = gemm.addend && gemm.addend->offset == gemm.c->offset;
  place("a", *gemm.a, matrices(m, k, gemm.transpose_a), Role::Operand);
  place("b", *gemm.b, matrices(k, n, gemm.transpose_b), Role::Operand);
  place("the result", *gemm.c, matrices(m, n), Role::Result);
  if (addsInPlace)
    *gemm.addend = *gemm.c;
  else if (gemm.addend)
    place("the addend", *gemm.addend, matrices(m, n), Role::Operand);
  if (gemm.bias)
    place("the bias", *gemm.bias, {n}, Role::Operand);
  addScales(gemm.scales.get(), *gemm.a, *gemm.b);
  addWorkspace(gemm.workspace.get(),
               gemm.workspace ? std::min(gemm.workspace->bytes(), schema::gemmWorkspaceBytes) : 0);

  tolerance = toleranceFor(*gemm.a, *gemm.c);
  description = fmt::format("a {} x {} x {} matmul {}", m, n, k, typesOf(*gemm.a, *gemm.c));
  mention(isBatch, "batched");
  mention(gemm.transpose_a, "a transposed");
  mention(gemm.transpose_b, "b transposed");
  mention(gemm.bias != nullptr, "with a bias");
  mention(gemm.addend != nullptr, "with an addend");
  mention(gemm.accumulate, "accumulating");
  mention(gemm.scales && gemm.scales->scaling != schema::Scaling::Tensor, "block-scaled");
}

void SmallCase::shrink(schema::GroupedGemmT &gemm) {
  // In hundredths of the rows: groups that end inside a tile, an empty one, a tiny one, an empty
  // one at the end, and rows that belong to none.
  constexpr std::array<int64_t, 6> bounds = {0, 45, 45, 46, 91, 91};
  int64_t groups =
      std::min((gemm.sums_rows ? gemm.c : gemm.b)->shape.front(), std::ssize(bounds) - 1);
  int64_t rows = std::min<int64_t>(gemm.a->shape.front(), 320);
  auto small = [&](int64_t size, int64_t base) {
    return gemm.scales ? shrunk(size, 256, schema::scaleBlock) : shrunk(size, base, 16);
  };
  int64_t k = small(gemm.a->shape.back(), 112), n = small(gemm.c->shape.back(), 80);
  std::vector<int32_t> offsets;
  for (int64_t bound : std::span(bounds).first(groups + 1))
    offsets.push_back(static_cast<int32_t>((bound * rows + 99) / 100));

  Shape tall = {rows, n}, stack = gemm.transpose_b ? Shape{groups, n, k} : Shape{groups, k, n};
  place("a", *gemm.a, {rows, k}, Role::Operand);
  place("b", *gemm.b, gemm.sums_rows ? tall : stack, Role::Operand);
  place("the result", *gemm.c, gemm.sums_rows ? stack : tall, Role::Result);
  if (!gemm.sums_rows) {
    tensors.back().view.shape.front() = offsets.back();
    tensors.push_back({"the rows of no group", *gemm.c, Role::Unspecified});
  }
  *gemm.offsets = addData(offsets);
  addScales(gemm.scales.get(), *gemm.a, *gemm.b);
  addWorkspace(gemm.workspace.get(), schema::groupedGemmWorkspaceBytes(groups, k, n));

  tolerance = toleranceFor(*gemm.a, *gemm.c);
  description = fmt::format("a grouped matmul of {} rows in {} uneven groups {}", rows, groups,
                            typesOf(*gemm.a, *gemm.c));
  mention(gemm.transpose_b, "b transposed");
  mention(gemm.sums_rows, "for the weights' gradient");
  mention(gemm.accumulate, "accumulating");
}

void SmallCase::shrink(schema::AttentionT &attention, schema::AttentionGradT *gradient) {
  const Shape q = attention.q->shape, v = attention.v->shape;
  // More than one tile. Some engines depend on the remainder.
  auto smallLength = [](int64_t length) { return shrunk(length - 1, 128, 128) + 1; };
  int64_t batch = std::min<int64_t>(q[0], 2), queries = smallLength(q[1]);
  int64_t oldWhole = attention.origin ? static_cast<int64_t>(attention.whole_length) : q[1];
  int64_t whole = attention.cached ? shrunk(oldWhole, 256, 128)
                                   : std::min(oldWhole, oldWhole > q[1] ? 2 * queries : queries);
  int64_t keys = attention.cached ? whole : queries;
  // ALiBi's slopes depend on the count of heads.
  int64_t kvHeads = attention.alibi ? v[2] : std::min<int64_t>(v[2], 2);
  int64_t heads = attention.alibi ? q[2] : kvHeads * std::min<int64_t>(q[2] / v[2], 3);

  place("q", *attention.q, {batch, queries, heads, q[3]}, Role::Operand);
  place("k", *attention.k, {batch, keys, kvHeads, q[3]}, Role::Operand);
  place("v", *attention.v, {batch, keys, kvHeads, v[3]}, Role::Operand);
  place("the output", *attention.out, {batch, queries, heads, v[3]}, Role::Result);
  // Its layout is the library's own affair, unless unpacked blocks are to be merged.
  place("the log-sum-exp", *attention.lse, {batch, heads, queries},
        attention.origin && !attention.spans ? Role::Result : Role::Unspecified);
  if (gradient) {
    place("the output's gradient", *gradient->d_out, attention.out->shape, Role::Operand);
    place("the gradient of q", *gradient->dq, attention.q->shape, Role::Result);
    place("the gradient of k", *gradient->dk, attention.k->shape, Role::Result);
    place("the gradient of v", *gradient->dv, attention.v->shape, Role::Result);
  }

  // Scores have a deviation of 2, so that a key too many or too few shows, and the cap bites.
  attention.scale = 6 / (amplitude * amplitude * std::sqrt(static_cast<float>(q[3])));
  attention.softcap = attention.softcap != 0 ? 2 : 0;
  attention.window = std::cmp_less(attention.window, oldWhole)
                         ? std::min<uint64_t>(attention.window, whole / 5 + 1)
                         : whole;
  attention.dropout = attention.dropout != 0 ? 0.25F : 0;
  if (attention.random)
    *attention.random = addData(std::vector{schema::RandomState(1, 1, 0, 0x9E3779B97F4A7C15, 0)});
  if (attention.origin) {
    int64_t otherHeads = static_cast<int64_t>(attention.whole_heads) - q[2];
    attention.whole_heads = heads + otherHeads;
    attention.whole_length = whole;
    addOrigin(attention, batch, whole - queries, otherHeads);
  }
  if (attention.spans)
    addSpans(attention, batch, whole);
  // More than Workspace.h allows so few tokens, whatever the options.
  addWorkspace(attention.workspace.get(), (32 << 20) + heads * (2 << 20));

  tolerance = attentionTolerance;
  description = fmt::format("attention{} over {} tokens with {} heads of size {}",
                            gradient ? " and its backward pass" : "", queries, heads, q[3]);
  mention(kvHeads < heads, "GQA");
  mention(attention.causal, "causal");
  mention(attention.window != 0, "with a window");
  mention(attention.spans != nullptr, "packed");
  mention(attention.softcap != 0, "with a soft cap");
  mention(attention.alibi, "with ALiBi");
  mention(attention.dropout != 0, "with dropout");
  mention(attention.cached, "against a KV cache");
}

/// Each sequence has three samples, cut at other places.
void SmallCase::addSpans(schema::AttentionT &attention, int64_t batch, int64_t length) {
  std::vector<int32_t> spans;
  int64_t longest = 0;
  for (int64_t sequence = 0; sequence < batch; ++sequence) {
    int64_t begin = 0;
    for (int64_t end : {length * (1 + sequence) / 7, length * (11 + sequence) / 13, length}) {
      for (int64_t token = begin; token < end; ++token)
        spans.insert(spans.end(), {static_cast<int32_t>(begin), static_cast<int32_t>(end)});
      longest = std::max(longest, end - begin);
      begin = end;
    }
  }
  *attention.spans = addData(spans);
  attention.span_words = 2;
  attention.longest = attention.longest != 0 ? longest : 0;
  attention.segments = 3 * batch + 2; // two slots stay empty
}

/// A block is the last on the diagonal. In a cache, one sequence has come far and the other has
/// not.
void SmallCase::addOrigin(schema::AttentionT &attention, int64_t batch, int64_t lead,
                          int64_t firstHead) {
  auto head = static_cast<int32_t>(firstHead), last = static_cast<int32_t>(lead);
  std::vector<int32_t> places = {0, head, last, last};
  if (attention.cached) {
    places = {0, head, last * 6 / 7, 0, 0, head, std::min(last, 3), 0};
    places.resize(4 * batch);
  }
  *attention.origin = addData(places);
}

void SmallCase::addScales(schema::ScalesT *scales, const schema::ViewT &a, const schema::ViewT &b) {
  if (!scales)
    return;
  for (auto [range, operand] : {std::pair(scales->a.get(), &a), std::pair(scales->b.get(), &b)}) {
    // Enough for each of the layouts, with their padding.
    int64_t columns = operand->shape.back(), rows = elementCountOf(*operand) / columns;
    schema::ViewT view;
    view.shape = {(rows + 3) * (static_cast<int64_t>(schema::scaleBlocksIn(columns)) + 3)};
    view.strides = {1};
    place("the scales", view, view.shape, Role::Scales);
    *range = {view.offset, view.shape.front() * sizeof(float)};
  }
}

void SmallCase::place(const char *name, schema::ViewT &view, Shape shape, Role role) {
  view.strides = stridesFor(view, shape);
  view.shape = std::move(shape);
  int64_t last = 0;
  for (size_t axis = 0; axis < view.shape.size(); ++axis)
    last += (view.shape[axis] - 1) * view.strides[axis];
  uint64_t misalignment = view.offset % 16;
  view.offset =
      reserve(misalignment + (last + 1) * elementBytes(view.type)).offset() + misalignment;
  tensors.push_back({name, view, role});
}

schema::Range SmallCase::reserve(uint64_t bytes) {
  schema::Range range(arenaBytes, bytes);
  imageBytes = arenaBytes = (arenaBytes + bytes + 511) / 256 * 256;
  return range;
}

template <typename Element>
schema::Range SmallCase::addData(const std::vector<Element> &elements) {
  std::span bytes = std::as_bytes(std::span(elements));
  schema::Range range = reserve(bytes.size());
  data.emplace_back(range.offset(), Image(bytes.begin(), bytes.end()));
  return range;
}

void SmallCase::addWorkspace(schema::Range *workspace, uint64_t bytes) {
  if (!workspace)
    return;
  *workspace = {arenaBytes, bytes};
  arenaBytes += bytes;
}

void SmallCase::mention(bool applies, std::string_view option) {
  if (applies)
    description.append(", ").append(option);
}

Image SmallCase::draw() const {
  Image image(imageBytes, std::byte{0xff});
  std::mt19937 random(1); // NOLINT(bugprone-random-generator-seed)
  for (const auto &[name, view, role] : tensors) {
    if (view.type == ElementType::E4M3) {
      // Any sign and fraction, with a magnitude from 1/2 to 2.
      forEachRow(view, [&, columns = view.shape.back()](uint64_t offset) {
        std::generate_n(&image[offset], columns,
                        [&] { return static_cast<std::byte>((random() & 0x8F) | 0x30); });
      });
      continue;
    }
    // Results too, so that one which is added to, or left out, shows.
    auto uniform = role == Role::Scales ? std::uniform_real_distribution(0.125F, 1.F)
                                        : std::uniform_real_distribution(-amplitude, amplitude);
    std::vector<float> values(elementCountOf(view));
    std::ranges::generate(values, [&] { return uniform(random); });
    writeTensor(image, view, std::move(values));
  }
  for (const auto &[offset, bytes] : data)
    std::ranges::copy(bytes, &image[offset]);
  return image;
}

std::string SmallCase::differenceOf(Image found, const Image &expected) const {
  for (const auto &[name, view, role] : tensors) {
    if (role == Role::Result) {
      std::vector<float> own = readTensor(found, view), plain = readTensor(expected, view);
      double largest = 1, worst = 0;
      size_t place = 0;
      for (size_t index = 0; index < own.size(); ++index) {
        double error = own[index] == plain[index] ? 0 : std::abs(own[index] - plain[index]);
        if (error = std::isnan(error) ? INFINITY : error; error > worst)
          worst = error, place = index;
        if (std::isfinite(plain[index]))
          largest = std::max<double>(largest, std::abs(plain[index]));
      }
      if (worst > tolerance * largest)
        return fmt::format("element {} of {} is {:g} and should be {:g}, where rounding explains "
                           "{:.2g} at most",
                           place, name, own[place], plain[place], tolerance * largest);
    }
    if (role == Role::Result || role == Role::Unspecified)
      forEachRow(view, [&, bytes = view.shape.back() * elementBytes(view.type)](uint64_t offset) {
        std::copy_n(&expected[offset], bytes, &found[offset]);
      });
  }
  return found == expected ? "" : "it wrote outside its results";
}

} // namespace lfc::runtime::gpu
