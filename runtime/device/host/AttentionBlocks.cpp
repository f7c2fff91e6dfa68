#include "runtime/device/host/AttentionBlocks.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace lfc::runtime::host {

AttentionBlocks::AttentionBlocks(const schema::Attention &attention, const Context &context)
    : routines(context.routines), q(*attention.q(), context.arena),
      k(*attention.k(), context.arena), v(*attention.v(), context.arena),
      out(*attention.out(), context.arena), batch(attention.q()->shape()->Get(0)),
      sequence(attention.q()->shape()->Get(1)), keyCount(attention.k()->shape()->Get(1)),
      heads(attention.q()->shape()->Get(2)), kvHeads(attention.k()->shape()->Get(2)),
      paddedSize(roundUp(q.size, routines.lanes)),
      wholeHeads(attention.origin() ? attention.whole_heads() : heads),
      wholeLength(attention.origin() ? attention.whole_length() : sequence),
      lse(floatsOf(matrixOf(*attention.lse(), context.arena))), scale(attention.scale()),
      dropout(attention.dropout()), softcap(attention.softcap()), causal(attention.causal()),
      cached(attention.cached()), alibi(attention.alibi()),
      window(attention.window() ? std::min<uint64_t>(attention.window(), wholeLength)
                                : wholeLength),
      chunk(std::min<uint64_t>(attention.chunk(), INT32_MAX)),
      random(dropout != 0 ? context.arena + attention.random()->offset() : nullptr),
      origin(attention.origin() ? context.arena + attention.origin()->offset() : nullptr),
      spans(attention.spans() ? context.arena + attention.spans()->offset() : nullptr),
      spanWords(attention.span_words()), longest(attention.longest()),
      hasLongSpans(spans && spanWords > 2), share(context.share) {}

AttentionBlocks::Origin AttentionBlocks::readOrigin(int64_t row) const {
  Origin place;
  if (origin)
    std::memcpy(&place, origin + (cached ? row * sizeof place : 0), sizeof place);
  return place;
}

AttentionBlocks::Sample AttentionBlocks::sampleOf(int64_t row, int64_t query,
                                                  const Origin &place) const {
  int64_t token = std::clamp<int64_t>(query + place.query, 0, wholeLength - 1);
  std::array<int32_t, 5> words = {0, static_cast<int32_t>(wholeLength)};
  if (size_t bytes = spanWords * sizeof(int32_t); spans)
    std::memcpy(words.data(), spans + (row * wholeLength + token) * bytes, bytes);
  auto own = [&](int32_t key) { return int64_t{key} - place.key; };
  Sample sample{{own(words[0]), own(words[1])}, {own(words[3]), own(words[4])}, words[2]};
  int64_t itself = query + place.lead(), position = itself - sample.keys.begin - sample.gap.count();
  auto seeNoFurtherBack = [&](int64_t distance) {
    int64_t first = itself - distance;
    sample.keys.begin =
        std::max(sample.keys.begin, first < sample.gap.end ? first - sample.gap.count() : first);
  };
  if (hasLongSpans && causal)
    seeNoFurtherBack(window - 1);
  if (chunk > 0)
    seeNoFurtherBack(position % chunk);
  return sample;
}

KeyRange AttentionBlocks::commonGap(const QueryBlock &queries) const {
  if (!hasLongSpans)
    return {};
  Origin place = readOrigin(queries.row);
  KeyRange first = sampleOf(queries.row, queries.first, place).gap;
  KeyRange last = sampleOf(queries.row, queries.first + queries.count - 1, place).gap;
  return first.begin == last.begin && first.end == last.end && first.count() > 0 ? first
                                                                                 : KeyRange();
}

float AttentionBlocks::slopeOf(int64_t head) const {
  auto power = static_cast<int64_t>(std::bit_floor<uint64_t>(wholeHeads));
  int64_t halfSteps = head < power ? 2 * head + 2 : 2 * (head - power) + 1;
  return std::exp2(-4 * static_cast<float>(halfSteps) / static_cast<float>(power));
}

QueryBlock AttentionBlocks::queryBlock(int64_t index) const {
  int64_t head = index / blocksPerHead(), first = index % blocksPerHead() * blockQueries;
  return {head / heads, head % heads, first, std::min(blockQueries, length() - first)};
}

float *AttentionBlocks::lseOf(const QueryBlock &queries) const {
  return lse + (queries.row * heads + queries.head) * sequence + queries.first;
}

KeyRange AttentionBlocks::visibleKeys(const QueryBlock &queries, KeyRange limits) const {
  Origin place = readOrigin(queries.row);
  int64_t end = queries.first + queries.count;
  if (hasBounds()) {
    int64_t begin = sampleOf(queries.row, queries.first, place).keys.begin;
    for (int64_t query = queries.first + 1; hasLongSpans && query < end; ++query)
      begin = std::min(begin, sampleOf(queries.row, query, place).keys.begin);
    limits = {std::max(limits.begin, begin),
              std::min(limits.end, sampleOf(queries.row, end - 1, place).keys.end)};
  }
  if (!causal)
    return limits;
  if (!hasLongSpans)
    limits.begin = std::max(limits.begin, queries.first + place.lead() - window + 1);
  return {limits.begin, std::min(limits.end, end + place.lead())};
}

void AttentionBlocks::gatherColumns(const Heads &tensor, const QueryBlock &queries,
                                    float *columns) const {
  if (queries.count < blockQueries)
    std::fill_n(columns, tensor.size * blockQueries, 0.F);
  routines.transpose(tensor.at(queries.row, queries.head, queries.first),
                     matrixOf(columns, blockQueries), queries.count, tensor.size);
}

Matrix AttentionBlocks::keyRows(const Heads &tensor, const QueryBlock &queries, KeyRange keys,
                                float *scratch) const {
  // Even f32 is copied: a head's rows lie so far apart that they would crowd a few cache sets.
  Matrix rows = matrixOf(scratch, paddedSize);
  routines.copy(tensor.at(queries.row, queries.head / (heads / kvHeads), keys.begin), rows,
                keys.count(), tensor.size);
  return rows;
}

void AttentionBlocks::multiplyIntoBlock(Matrix rows, int64_t size, KeyRange keys,
                                        const float *columns, const QueryBlock &queries,
                                        float *block) const {
  routines.multiply({.m = keys.count(),
                     .n = roundUp(queries.count, routines.lanes),
                     .k = size,
                     .a = floatsOf(rows),
                     .aRowStride = rows.stride,
                     .aDepthStride = 1,
                     .b = columns,
                     .bRowStride = blockQueries,
                     .bPanelStride = routines.tileColumns,
                     .c = block,
                     .cRowStride = blockQueries});
}

void AttentionBlocks::addToColumns(Matrix rows, int64_t size, KeyRange keys, const float *block,
                                   const QueryBlock &queries, float *columns) const {
  routines.multiply({.m = size,
                     .n = roundUp(queries.count, routines.lanes),
                     .k = keys.count(),
                     .a = floatsOf(rows),
                     .aRowStride = 1,
                     .aDepthStride = rows.stride,
                     .b = block,
                     .bRowStride = blockQueries,
                     .bPanelStride = routines.tileColumns,
                     .c = columns,
                     .cRowStride = blockQueries,
                     .accumulate = true});
}

void AttentionBlocks::drawDropout(const QueryBlock &queries, KeyRange keys, const Origin &place,
                                  float *keep) const {
  schema::RandomState state;
  std::memcpy(&state, random, sizeof state);
  std::array<uint64_t, blockQueries> firstIndices = {};
  for (int64_t query = 0; query < queries.count; ++query) {
    int64_t token = queries.first + query + place.query, size = wholeLength, position = token;
    uint64_t row = queries.row + place.row + state.first_row();
    if (hasLongSpans) {
      int64_t number = sampleOf(queries.row, queries.first + query, place).number;
      std::tie(size, row, position) = std::tuple(longest, number / longest, number % longest);
    }
    uint64_t head = row * wholeHeads + queries.head + place.head;
    firstIndices[query] =
        (head * size + position) * size + keys.begin + place.key + position - token;
  }
  routines.drawDropout({state.key(), state.step(), dropout, firstIndices.data()}, keys.count(),
                       queries.count, keep);
}

ScoreBlock AttentionBlocks::describeScores(float *scores, const QueryBlock &queries, KeyRange keys,
                                           float *keep, SampleBounds &bounds) const {
  Origin place = readOrigin(queries.row);
  bool hasGaps = false;
  for (int64_t query = 0; hasBounds() && query < queries.count; ++query) {
    auto rowOf = [&](int64_t key) {
      return static_cast<int32_t>(std::clamp<int64_t>(key - keys.begin, 0, blockKeys));
    };
    Sample sample = sampleOf(queries.row, queries.first + query, place);
    bounds.first[query] = rowOf(sample.keys.begin);
    bounds.end[query] = rowOf(sample.keys.end);
    bounds.gapFirst[query] = rowOf(sample.gap.begin);
    bounds.gapEnd[query] = rowOf(sample.gap.end);
    bounds.gapLength[query] = static_cast<float>(sample.gap.count());
    hasGaps |= sample.gap.count() > 0;
  }
  if (random)
    drawDropout(queries, keys, place, keep);
  int64_t lead = queries.first + place.lead() - keys.begin;
  auto withinBlock = [&](int64_t distance) {
    return static_cast<int32_t>(std::clamp(distance - lead, -blockKeys, blockQueries));
  };
  return {.scores = scores,
          .keys = keys.count(),
          .queries = queries.count,
          .scale = scale,
          .firstVisible = withinBlock(causal ? 0 : -wholeLength),
          .endVisible = withinBlock(hasLongSpans ? wholeLength : window),
          .keep = random ? keep : nullptr,
          .firstKeys = hasBounds() ? bounds.first.data() : nullptr,
          .endKeys = bounds.end.data(),
          .gapFirst = hasGaps ? bounds.gapFirst.data() : nullptr,
          .gapEnd = bounds.gapEnd.data(),
          .gapLength = bounds.gapLength.data(),
          .softcap = softcap,
          .slope = alibi ? slopeOf(queries.head + place.head) : 0,
          .lead = static_cast<float>(lead)};
}

} // namespace lfc::runtime::host
