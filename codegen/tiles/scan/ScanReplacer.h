#pragma once

#include "codegen/tiles/Replacement.h"

namespace lfc::codegen {

/// For `exec.scan` and `exec.scan_grad`.
std::optional<Offer> offerScan(const ReplacementRequest &request);
llvm::SmallVector<TileChoice, 1> emitScan(const KernelSite &site,
                                          const ReplacementRequest &request);

/// The largest head and state that those take on a GPU; zeros if they take none.
struct ScanSizes {
  int64_t head = 0, state = 0;
};
ScanSizes largestScanSizes(const GpuDescription &gpu, bool isDelta);

} // namespace lfc::codegen
