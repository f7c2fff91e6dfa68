#include "codegen/gpu/RowGroups.h"

#include <bit>

namespace lfc::codegen {

RowGroups::Tile RowGroups::findTile(Expr number, int64_t height) const {
  auto firstTile = [&](Expr group) { return firstRow(group) / height + group; };
  Expr group = kernel.constant(0);
  for (uint64_t step = std::bit_floor<uint64_t>(groups - 1); step > 0; step /= 2) {
    Expr later = min(group + step, groups - 1);
    group = select(firstTile(later) <= number, later, group);
  }
  Expr first = firstTile(group);
  Expr begin = firstRow(group);
  begin = begin + (number - first) * height;
  Expr end = firstRow(group + 1);
  Expr hasRows = begin < end;
  return {group, begin, end, hasRows & (first <= number)};
}

} // namespace lfc::codegen
