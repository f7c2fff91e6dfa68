#include "tools/lib/export/StoredModel.h"

#include "runtime/weights/Placement.h"
#include "runtime/weights/TensorTable.h"
#include "runtime/weights/WeightNames.h"
#include "tools/lib/export/TensorNames.h"

#include <limits>
#include <numeric>

namespace lfc::exporter {
using namespace runtime;
namespace {

/// A row is another's twin within this share of its typical distance from the others. The token
/// that ends SmolLM2-135M's replies has 0.016 in the base, and 0.15 once the model has learnt it.
constexpr double twinDistance = 0.05;

struct Candidate {
  int64_t id;
  std::vector<float> row;
  /// Of the squared distances from the other rows.
  double least = std::numeric_limits<double>::infinity(), sum = 0;

  void compare(const float *other) {
    double square = std::transform_reduce(row.begin(), row.end(), other, 0.0F, std::plus(),
                                          [](float a, float b) { return (a - b) * (a - b); });
    least = std::min(least, square);
    sum += square;
  }
};

} // namespace

std::vector<int64_t> findUnlearntTokens(const fs::path &folder, const std::vector<int64_t> &ids) {
  const StoredTensors tensors = listWeights(folder);
  std::optional<std::string> name = findAnyName(tensors, headNames);
  if (!name)
    name = findAnyName(tensors, embeddingNames);
  if (!name)
    return {};
  const StoredTensor &head = tensors.at(*name);
  if (!head.isFloat() || head.shape.size() != 2 || head.bytes == 0)
    return {}; // loading says what is wrong with it
  const int64_t rows = head.shape[0];
  const uint64_t width = head.shape[1];
  TensorReader reader(head);
  std::vector<Candidate> candidates;
  for (int64_t id : ids)
    if (id < rows) {
      candidates.push_back({id, std::vector<float>(width)});
      reader.read(id * width, candidates.back().row);
    }

  std::vector<float> values;
  forEachPiece({0, static_cast<uint64_t>(rows)}, defaultPieceElements / width + 1,
               [&](Extent piece) {
                 values.resize(piece.size() * width);
                 reader.read(piece.begin * width, values);
                 for (Candidate &candidate : candidates)
                   for (uint64_t row = piece.begin; row < piece.end; ++row)
                     if (row != static_cast<uint64_t>(candidate.id))
                       candidate.compare(&values[(row - piece.begin) * width]);
               });
  std::vector<int64_t> unlearnt;
  for (const Candidate &each : candidates)
    if (each.least <= twinDistance * twinDistance * each.sum / static_cast<double>(rows))
      unlearnt.push_back(each.id);
  return unlearnt;
}

} // namespace lfc::exporter
