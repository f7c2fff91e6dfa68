#include "codegen/tiles/Layout.h"

#include "llvm/ADT/STLExtras.h"

namespace lfc::codegen::tiles {

Layout Layout::coalesced(int64_t rows, int64_t columns, int64_t run, int64_t threads) {
  Layout layout{rows, columns, {}, {}};
  // What the threads cover together.
  Offset span{1, run};
  for (int64_t count = 1; count < threads; count *= 2)
    if (columns % (2 * span.column) == 0) {
      layout.threads.push_back({0, span.column});
      span.column *= 2;
    } else if (rows % (2 * span.row) == 0) {
      layout.threads.push_back({span.row, 0});
      span.row *= 2;
    } else {
      layout.threads.emplace_back();
    }
  for (int64_t row = 0; row < rows; row += span.row)
    for (int64_t column = 0; column < columns; column += span.column)
      for (int64_t within = 0; within < run; ++within)
        layout.registers.push_back({row, column + within});
  return layout;
}

Layout Layout::transposed() const {
  Layout turned{columns, rows, threads, registers};
  for (Offset &offset : llvm::concat<Offset>(turned.threads, turned.registers))
    offset = offset.transposed();
  return turned;
}

Layout Layout::perRow() const {
  Layout narrow{rows, 1, {}, {}};
  for (Offset step : threads)
    narrow.threads.push_back({step.row, 0});
  for (Offset offset : registers)
    if (Offset row{offset.row, 0}; !llvm::is_contained(narrow.registers, row))
      narrow.registers.push_back(row);
  return narrow;
}

int64_t Layout::runLength() const {
  auto hasRuns = [&](int64_t run) {
    for (auto [index, offset] : llvm::enumerate(registers)) {
      auto within = static_cast<int64_t>(index) % run;
      Offset first = registers[index - within];
      if (first.column % run != 0 || offset != first + Offset{0, within})
        return false;
    }
    return registers.size() % run == 0 &&
           llvm::all_of(threads, [&](Offset step) { return step.column % run == 0; });
  };
  int64_t run = 1;
  while (hasRuns(2 * run))
    run *= 2;
  return run;
}

int64_t Layout::copyBits() const {
  int64_t bits = 0;
  for (auto [bit, step] : llvm::enumerate(threads))
    bits |= step == Offset() ? int64_t{1} << bit : 0;
  return bits;
}

} // namespace lfc::codegen::tiles
