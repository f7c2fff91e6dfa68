#include "codegen/gpu/simt/Simt.h"

#include "codegen/gpu/simt/SimtDialect.cpp.inc"
#define GET_OP_CLASSES
#include "codegen/gpu/simt/SimtOps.cpp.inc"

void lfc::simt::SimtDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "codegen/gpu/simt/SimtOps.cpp.inc"
      >();
}
