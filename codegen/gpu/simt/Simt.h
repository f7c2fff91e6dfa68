#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "codegen/gpu/simt/SimtDialect.h.inc"
#define GET_OP_CLASSES
#include "codegen/gpu/simt/SimtOps.h.inc"
