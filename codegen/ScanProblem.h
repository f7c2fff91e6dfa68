// What all kernels of a scan share. `graph.scan` says what it computes,
// or else `graph.delta_rule`, whose beta is the `step`.

#pragma once

#include "codegen/Expr.h"

namespace lfc::codegen {

/// Something for each operand of `exec.scan` or `exec.scan_grad`, in their order, which is that of
/// the kernels' arguments too. It is null for one that is absent.
template <class T>
struct ScanTensors {
  T query, key, value, logDecay, step, skip, positions, count;
  T output; ///< or its gradient
  T dQuery, dKey, dValue, dLogDecay, dStep, dSkip;

  template <class Function>
  auto map(Function f) const {
    return ScanTensors<decltype(f(query))>{
        f(query),  f(key),    f(value), f(logDecay), f(step),      f(skip),  f(positions), f(count),
        f(output), f(dQuery), f(dKey),  f(dValue),   f(dLogDecay), f(dStep), f(dSkip)};
  }

  llvm::SmallVector<T> present() const {
    llvm::SmallVector<T> all;
    map([&](T each) { return all.emplace_back(each); });
    llvm::erase(all, T());
    return all;
  }
};

struct ScanProblem {
  ScanProblem(const ScanTensors<mlir::MemRefType> &types, int64_t chunk, bool isDelta)
      : types(types), isDelta(isDelta), chunk(chunk), batch(types.value.getDimSize(0)),
        length(types.value.getDimSize(1)), heads(types.value.getDimSize(2)),
        headSize(types.value.getDimSize(3)), groups(types.key.getDimSize(2)),
        stateSize(types.key.getDimSize(3)), headsInGroup(heads / groups) {}

  /// Of an `exec.scan` or an `exec.scan_grad`.
  template <class Op>
  static ScanProblem of(Op op) {
    auto type = [](mlir::Value view) {
      return view ? mlir::cast<mlir::MemRefType>(view.getType()) : mlir::MemRefType();
    };
    auto scale = [&](mlir::ValueRange scales, size_t number) {
      return type(number < scales.size() ? scales[number] : mlir::Value());
    };
    ScanTensors<mlir::MemRefType> all{type(op.getQuery()),      type(op.getKey()),
                                      type(op.getValue()),      type(op.getLogDecay()),
                                      scale(op.getScales(), 0), scale(op.getScales(), 1),
                                      type(op.getPositions()),  type(op.getCount())};
    if constexpr (requires { op.getOutput(); }) {
      all.output = type(op.getOutput());
    } else {
      all.output = type(op.getDOutput());
      all.dQuery = type(op.getDQuery());
      all.dKey = type(op.getDKey());
      all.dValue = type(op.getDValue());
      all.dLogDecay = type(op.getDLogDecay());
      all.dStep = scale(op.getDScales(), 0);
      all.dSkip = scale(op.getDScales(), 1);
    }
    return {all, op.getChunk(), op.getDelta()};
  }

  bool isGradient() const { return static_cast<bool>(types.dQuery); }

  /// Whether each channel of a key has a decay of its own.
  bool decaysByChannel() const { return types.logDecay.getRank() == 4; }

  /// What the plain kernels of a delta rule's gradient hand one another, in f32: two numbers for
  /// each of the value's, and one for each of the key's.
  int64_t plainWorkspaceBytes() const {
    return isDelta && isGradient()
               ? 4 * (2 * types.value.getNumElements() + types.key.getNumElements())
               : 0;
  }

  ScanTensors<mlir::MemRefType> types;
  bool isDelta;
  int64_t chunk, batch, length, heads, headSize, groups, stateSize, headsInGroup;
};

/// A state goes forward along the sequence, and its gradient backward.
enum class ScanDirection { Forward, Backward };

/// A kernel's argument, by coordinates.
struct StridedArray {
  explicit operator bool() const { return static_cast<bool>(array); }

  Expr indexOf(llvm::ArrayRef<Expr> coordinates) const {
    Expr index = kernel->constant(0);
    for (auto [coordinate, stride] : llvm::zip_equal(coordinates, stridesOf(type)))
      index = index + kernel->constant(coordinate) * stride;
    return index;
  }
  Expr load(llvm::ArrayRef<Expr> coordinates) const {
    return kernel->load(array, indexOf(coordinates));
  }
  void store(llvm::ArrayRef<Expr> coordinates, Expr value) const {
    kernel->store(array, indexOf(coordinates), value);
  }

  ExprBuilder *kernel = nullptr;
  mlir::Value array;
  mlir::MemRefType type;
};

/// A kernel's first arguments.
struct ScanArguments : ScanTensors<StridedArray> {
  ScanArguments(ExprBuilder &kernel, const ScanProblem &problem)
      : ScanTensors(problem.types.map([&](mlir::MemRefType type) {
          return type ? StridedArray{&kernel, kernel.nextArgument(), type} : StridedArray();
        })),
        realTokens(count ? min(toIndex(count.load({})), problem.length)
                         : kernel.constant(problem.length)) {}

  Expr realTokens; ///< of each sequence
};

} // namespace lfc::codegen
