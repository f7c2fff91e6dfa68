#include "runtime/weights/Placement.h"

#include "runtime/artifact/Mesh.h"

#include <utility>

namespace lfc::runtime {
namespace {

/// The lowest rank whose row-major position over `axes` is `position`. For sets of axes that are
/// disjoint, such ranks add up.
int lowestRankAt(const schema::Artifact &artifact, const AxisList &axes, int position) {
  int rank = 0;
  for (uint32_t index = axes.size(); index-- > 0;) {
    auto size = static_cast<int>(artifact.mesh()->Get(axes[index])->size());
    rank += position % size * rankStride(artifact, axes[index]);
    position /= size;
  }
  return rank;
}

int lowestRankOf(const schema::Artifact &artifact, const schema::Parameter &parameter) {
  const auto &stages = *artifact.buckets()->Get(parameter.bucket())->pipeline_ranks();
  int rank =
      static_cast<int>(*std::min_element(stages.begin(), stages.end())) * rankStride(artifact, 0);
  return rank + lowestRankAt(artifact, *parameter.home_axes(), static_cast<int>(parameter.home()));
}

bool liesOn(const MeshPoint &point, const schema::Parameter &parameter,
            const schema::Bucket &bucket) {
  const auto &stages = *bucket.pipeline_ranks();
  return std::count(stages.begin(), stages.end(), point.pipelineRank()) > 0 &&
         std::cmp_equal(point.positionOver(*parameter.home_axes()), parameter.home());
}

} // namespace

Placement::Placement(const schema::Artifact &artifact, const schema::Parameter &parameter, int rank)
    : dimensions{{1, 1, {{0, 0, 1}}}} {
  MeshPoint point(artifact, rank);
  const schema::Bucket &bucket = *artifact.buckets()->Get(parameter.bucket());
  int shardIndex = point.positionOver(*bucket.shard_axes());
  int lowestReplica =
      lowestRankOf(artifact, parameter) + lowestRankAt(artifact, *bucket.shard_axes(), shardIndex);

  for (uint32_t index = 0; index < parameter.shape()->size(); ++index) {
    uint64_t size = parameter.shape()->Get(index);
    Dimension dimension{size, size, {{0, 0, size}}};
    for (const schema::Cut *cut : *parameter.cuts()) {
      if (cut->dimension() != index)
        continue;
      int position = point.positionOver(*cut->axes());
      dimension = cutDimension(*cut, position);
      lowestReplica += lowestRankAt(artifact, *cut->axes(), position);
    }
    append(std::move(dimension));
  }
  firstReplica = rank == lowestReplica;

  uint64_t first = shardIndex * bucket.shard_elements();
  shift = parameter.offset() - first;
  Extent inBucket = Extent{first, first + bucket.shard_elements()}.within(
      {parameter.offset(), parameter.offset() + localSize});
  if (!inBucket.empty() && liesOn(point, parameter, bucket))
    shard = {inBucket.begin - parameter.offset(), inBucket.end - parameter.offset()};
}

Placement::Dimension Placement::cutDimension(const schema::Cut &cut, uint64_t position) {
  Dimension dimension{0, 0, {}};
  for (uint32_t index = 0; index < cut.runs()->size(); ++index) {
    uint64_t run = cut.runs()->Get(index), block = cut.blocks()->Get(index);
    Extent held = Extent{position * block, (position + 1) * block}.within({0, run});
    if (!held.empty())
      dimension.blocks.push_back(
          {dimension.namedSize + held.begin, dimension.localSize, held.size()});
    dimension.namedSize += run;
    dimension.localSize += block;
  }
  return dimension;
}

// A whole dimension only widens the blocks of the one before, which keeps stretches long.
void Placement::append(Dimension dimension) {
  namedSize *= dimension.namedSize;
  localSize *= dimension.localSize;
  uint64_t size = 0;
  for (const Stretch &block : dimension.blocks)
    size += block.count;
  if (size != dimension.namedSize || size != dimension.localSize) {
    dimensions.push_back(std::move(dimension));
    return;
  }
  Dimension &outer = dimensions.back();
  outer.namedSize *= size;
  outer.localSize *= size;
  for (Stretch &block : outer.blocks)
    block = {block.named * size, block.local * size, block.count * size};
}

/// A local index that parts the elements before `named` from the others.
uint64_t Placement::localFrom(uint64_t named) const {
  uint64_t local = 0, namedStride = namedSize, localStride = localSize;
  for (const Dimension &dimension : dimensions) {
    namedStride /= dimension.namedSize;
    localStride /= dimension.localSize;
    uint64_t index = named / namedStride;
    named %= namedStride;
    auto block = std::ranges::find_if(
        dimension.blocks, [&](const Stretch &next) { return index < next.named + next.count; });
    if (block == dimension.blocks.end())
      return local + dimension.localSize * localStride;
    if (index < block->named)
      return local + block->local * localStride;
    local += (block->local + index - block->named) * localStride;
  }
  return local;
}

void Placement::forEachStretch(Extent local, const std::function<void(Stretch)> &take) const {
  if (!local.empty())
    visit(0, {0, 0, localSize}, local, take);
}

/// `row` is the slice that the dimensions before `depth` have chosen: its named index as if those
/// were all, and its local elements. It overlaps `local`.
void Placement::visit(size_t depth, Stretch row, Extent local,
                      const std::function<void(Stretch)> &take) const {
  const Dimension &dimension = dimensions[depth];
  uint64_t stride = row.count / dimension.localSize;
  local = local.within({row.local, row.local + row.count});
  Extent touched{(local.begin - row.local) / stride, (local.end - row.local - 1) / stride + 1};
  for (const Stretch &block : dimension.blocks) {
    Extent indices = touched.within({block.local, block.local + block.count});
    if (indices.empty())
      continue;
    uint64_t named = row.named * dimension.namedSize + block.named + (indices.begin - block.local);
    if (depth + 1 == dimensions.size())
      take({named, row.local + indices.begin, indices.size()});
    else
      for (uint64_t index = indices.begin; index < indices.end; ++index)
        visit(depth + 1, {named++, row.local + index * stride, stride}, local, take);
  }
}

std::vector<int> Placement::holders(const schema::Artifact &artifact,
                                    const schema::Parameter &parameter, Extent named) {
  const schema::Bucket &bucket = *artifact.buckets()->Get(parameter.bucket());
  MeshPoint origin(artifact, 0);
  // For each local tensor, the rank that has its bucket's first shard.
  std::vector<int> bases = {lowestRankOf(artifact, parameter)};
  for (const schema::Cut *cut : *parameter.cuts()) {
    size_t known = bases.size();
    for (int position = 1; position < origin.countOver(*cut->axes()); ++position)
      for (size_t index = 0; index < known; ++index)
        bases.push_back(bases[index] + lowestRankAt(artifact, *cut->axes(), position));
  }

  std::vector<int> ranks;
  for (int base : bases) {
    Extent local = Placement(artifact, parameter, base).localOf(named);
    if (local.empty())
      continue;
    auto shardOf = [&](uint64_t index) {
      return static_cast<int>((parameter.offset() + index) / bucket.shard_elements());
    };
    for (int shard = shardOf(local.begin); shard <= shardOf(local.end - 1); ++shard)
      ranks.push_back(base + lowestRankAt(artifact, *bucket.shard_axes(), shard));
  }
  return ranks;
}

} // namespace lfc::runtime
