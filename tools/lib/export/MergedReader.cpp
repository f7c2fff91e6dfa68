#include "runtime/options/Nf4.h"
#include "runtime/weights/Narrowing.h"
#include "runtime/weights/Placement.h"
#include "runtime/weights/TensorTable.h"
#include "tools/lib/export/MergeAdapter.h"

#include <numeric>

namespace lfc::exporter {
using namespace runtime;
namespace {

/// One of a change's two factors, at a term of their sum and an input or output.
float factorAt(const LowRankChange &change, bool ofA, uint64_t term, uint64_t index) {
  uint64_t inputs = change.a->size() / (change.experts * change.rank);
  return ofA ? (*change.a)[(change.expert * change.rank + term) * inputs + index]
             : (*change.b)[(index * change.rank + term) * change.experts + change.expert];
}

/// Leaves what a run decodes from these values, the first of which begins a block.
void roundToNf4(std::span<float> values) {
  float scale = 0;
  for (size_t first = 0; first + 8 <= values.size(); first += 8) {
    std::span<float> rest = values.subspan(first);
    if (first % nf4BlockElements == 0)
      scale = largestMagnitude(rest.first(std::min<size_t>(nf4BlockElements, rest.size())));
    uint32_t word = encodeNf4(rest.first<8>(), scale);
    for (size_t at = 0; at < 8; ++at)
      rest[at] = nf4Values[word >> (4 * at) & 15] * scale;
  }
}

/// `right` is the change's factor of [rank, columns].
void addChange(const LowRankChange &change, std::span<const float> right, uint64_t row,
               std::span<float> values) {
  std::vector<float> sums(values.size());
  for (uint64_t term = 0; term < change.rank; ++term) {
    float factor = factorAt(change, change.isTransposed, term, change.firstRow + row) *
                   static_cast<float>(change.scale);
    for (uint64_t column = 0; column < sums.size(); ++column)
      sums[column] += factor * right[term * sums.size() + column];
  }
  std::ranges::transform(sums, values, values.begin(), std::plus());
}

} // namespace

void readMerged(const MergedTensor &tensor,
                const std::function<void(std::span<const float>)> &take) {
  if (tensor.stack) {
    Stacker stacker(*tensor.stack);
    for (const MergedTensor &matrix : tensor.matrices)
      readMerged(matrix, [&](std::span<const float> values) { stacker.add(values, take); });
    return;
  }
  TensorReader reader(tensor.stored);
  bool changesRows = tensor.change || !tensor.newRows.empty();
  uint64_t columns = changesRows ? tensor.stored.shape[1] : 1;
  std::vector<float> right, values;
  if (const auto &change = tensor.change)
    for (uint64_t term = 0; term < change->rank; ++term)
      for (uint64_t column = 0; column < columns; ++column)
        right.push_back(factorAt(*change, !change->isTransposed, term, column));

  // A piece holds whole rows and whole blocks of NF4.
  uint64_t granule = std::lcm(columns, nf4BlockElements);
  uint64_t most = std::max(granule, defaultPieceElements / granule * granule);
  forEachPiece({0, elementCount(tensor.stored.shape)}, most, [&](Extent piece) {
    values.resize(piece.size());
    reader.read(piece.begin, values);
    if (tensor.roundsToNf4)
      roundToNf4(values);
    for (uint64_t at = 0; changesRows && at < values.size(); at += columns) {
      uint64_t row = (piece.begin + at) / columns;
      if (auto found = tensor.newRows.find(row); found != tensor.newRows.end())
        std::ranges::copy(found->second, &values[at]);
      if (tensor.change)
        addChange(*tensor.change, right, row, std::span(values).subspan(at, columns));
    }
    take(values);
  });
}

} // namespace lfc::exporter
