#pragma once

#include "mlir/IR/Builders.h"

namespace lfc::codegen {

using Coordinates = llvm::SmallVector<mlir::Value, 4>;

/// Arithmetic on indices, which are never negative, in an integer type of the emitter's choice.
class IndexMath {
public:
  IndexMath(mlir::ImplicitLocOpBuilder &builder, mlir::IntegerType type) : b(builder), type(type) {}

  mlir::Value constant(int64_t value) const;
  /// From `index` or another integer type.
  mlir::Value from(mlir::Value value) const;
  /// To `index`, as loads and stores want it.
  mlir::Value address(mlir::Value value) const;

  mlir::Value add(mlir::Value a, mlir::Value c) const;
  mlir::Value add(mlir::Value a, int64_t c) const { return add(a, constant(c)); }
  mlir::Value multiply(mlir::Value a, int64_t c) const;
  mlir::Value divide(mlir::Value a, int64_t c) const;
  mlir::Value remainder(mlir::Value a, int64_t c) const;
  mlir::Value atMost(mlir::Value a, int64_t c) const;
  mlir::Value isBelow(mlir::Value a, int64_t c) const;

  Coordinates delinearize(mlir::Value flat, llvm::ArrayRef<int64_t> shape) const;
  /// Undoes `delinearize` rather than multiplying out, so a dense access costs no division.
  mlir::Value linearize(llvm::ArrayRef<mlir::Value> coordinates, llvm::ArrayRef<int64_t> shape,
                        llvm::ArrayRef<int64_t> strides) const;
  mlir::Value linearize(llvm::ArrayRef<mlir::Value> coordinates,
                        llvm::ArrayRef<int64_t> shape) const;

private:
  mlir::Value join(mlir::Value outer, int64_t size, mlir::Value inner) const;

  mlir::ImplicitLocOpBuilder &b;
  mlir::IntegerType type;
};

} // namespace lfc::codegen
