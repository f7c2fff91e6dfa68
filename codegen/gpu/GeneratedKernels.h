// GPU kernels for the operations that are not fusions. An operand is described by a statically
// shaped memref type, dense or with a strided layout whose last stride is 1, and is passed as a
// pointer to its first element. Artifact.fbs says what each operation means. All are deterministic.

#pragma once

#include "codegen/gpu/GpuKernel.h"

namespace lfc::codegen {

/// table[ids[t], :] += rows[t, :] for each t whose id is not `skippedId`. All three are dense.
/// `skippedId` may lie outside the table.
struct ScatterAddProblem {
  mlir::MemRefType rows;  ///< [tokens, width], f32 or bf16
  mlir::MemRefType ids;   ///< [tokens], i32
  mlir::MemRefType table; ///< [entries, width], f32
  int64_t skippedId = -1;
};

/// Arguments: rows, ids, table.
GpuKernel emitScatterAddKernel(const KernelSite &site, const ScatterAddProblem &problem);

/// table[ids[t], :] = rows[t, :] for each t whose id is not negative, with these same arguments.
GpuKernel emitScatterKernel(const KernelSite &site, mlir::MemRefType rows, mlir::MemRefType ids,
                            mlir::MemRefType table);

/// A stable sort of (token, slot) pairs by group. Pair p = token x k + slot belongs to group
/// min(unsigned(ids[p]), groups - 1). Where it comes to `row`, pairs[row] = p, tokens[row] = p / k
/// and places[p] = row. The groups + 1 offsets say where each group's rows begin. All are i32.
struct DispatchProblem {
  mlir::MemRefType ids; ///< dense [tokens, k]
  int64_t groups = 0;
};

/// Arguments: ids, pairs, tokens, places, offsets.
GpuKernel emitDispatchKernel(const KernelSite &site, const DispatchProblem &problem);

} // namespace lfc::codegen
