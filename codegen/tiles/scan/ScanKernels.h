// Mamba-2's chunked scan (SSD) on tensor cores. ScanExpansion.cpp in dialects/graph has the
// algebra.
//
//   decays    each token's `Factor`s, from a sum along its chunk
//   states    a block takes a slice of a head's state through the chunks, in f32 registers, and
//             stores what each chunk begins with in bf16
//   heads     a block has a chunk, and takes heads of one group in turn, which share its scores:
//             output = (scores x decays) value + decay from the start x query state^T
//
// The gradient mirrors that in time. `states` runs both ways; `heads` runs backward, with key for
// query and d_output for value, and gives d_value. `groups` is the same product with the roles of
// the state's rows and columns exchanged, summed over heads: forward it gives d_query, and backward
// d_key. Each leaves its terms of the decay's gradient for a last kernel to sum.
//
// A delta rule is a scan of its *updates*, which DeltaRuleExpansion.cpp defines. `inverses` and
// `corrections` take the place of `states`, and find those too, and backward d_value. `groups` then
// runs twice more, for the keys' scores with one another.
//
// A decay for each channel goes into the queries and keys, as Channels.h says, and the `Factor`s
// are then only masks. `outputs` takes the place of `heads`, and `channels` that of `groups`.
//
// No other [chunk, chunk] matrix leaves the registers, and each sum has a fixed order.

#pragma once

#include "codegen/tiles/scan/ScanPlan.h"

namespace lfc::codegen::scan {

/// To run in order. All take the problem's tensors, and then the workspace twice.
llvm::SmallVector<GpuKernel> emitKernels(const KernelSite &site, const Plan &plan);

GpuKernel emitDecays(const KernelSite &site, const Plan &plan);
GpuKernel emitStates(const KernelSite &site, const Plan &plan, ScanDirection direction);
GpuKernel emitHeads(const KernelSite &site, const Plan &plan, ScanDirection direction);
GpuKernel emitInverses(const KernelSite &site, const Plan &plan);
GpuKernel emitCorrections(const KernelSite &site, const Plan &plan, ScanDirection direction);
/// What reads the state: a query, or in a delta rule also a key.
enum class Reader { Query, Key };
GpuKernel emitGroups(const KernelSite &site, const Plan &plan, ScanDirection direction,
                     Reader reader);
GpuKernel emitOutputs(const KernelSite &site, const Plan &plan);
GpuKernel emitChannelGradients(const KernelSite &site, const Plan &plan);
/// Where several blocks or kernels each gave a part of a gradient.
GpuKernel emitSumOfShares(const KernelSite &site, const Plan &plan);
GpuKernel emitDecayGradient(const KernelSite &site, const Plan &plan);

} // namespace lfc::codegen::scan
