#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <vector>

namespace lfc::runtime {

using AxisList = flatbuffers::Vector<uint32_t>;

/// What a step along `axis` adds to a rank's number.
inline int rankStride(const schema::Artifact &artifact, uint32_t axis) {
  int stride = 1;
  for (uint32_t inner = axis + 1; inner < artifact.mesh()->size(); ++inner)
    stride *= static_cast<int>(artifact.mesh()->Get(inner)->size());
  return stride;
}

inline int rankCount(const schema::Artifact &artifact) {
  return static_cast<int>(artifact.mesh()->Get(0)->size()) * rankStride(artifact, 0);
}

/// A rank's place in an artifact's mesh.
class MeshPoint {
public:
  MeshPoint(const schema::Artifact &artifact, int rank)
      : artifact(&artifact), place(artifact.mesh()->size()) {
    for (size_t axis = place.size(); axis-- > 0; rank /= sizeOf(axis))
      place[axis] = rank % sizeOf(axis);
  }

  const std::vector<int32_t> &coordinates() const { return place; }
  uint32_t pipelineRank() const { return place[0]; }
  const schema::Program &program() const { return *artifact->programs()->Get(pipelineRank()); }

  /// The row-major position over `axes`, and how many there are.
  int positionOver(const AxisList &axes) const {
    int position = 0;
    for (uint32_t axis : axes)
      position = position * sizeOf(axis) + place[axis];
    return position;
  }
  int countOver(const AxisList &axes) const {
    int count = 1;
    for (uint32_t axis : axes)
      count *= sizeOf(axis);
    return count;
  }

private:
  int sizeOf(size_t axis) const { return static_cast<int>(artifact->mesh()->Get(axis)->size()); }

  const schema::Artifact *artifact;
  std::vector<int32_t> place;
};

} // namespace lfc::runtime
