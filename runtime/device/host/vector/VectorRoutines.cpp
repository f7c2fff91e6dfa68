#include "runtime/device/host/vector/VectorRoutines.h"

#include "runtime/device/host/vector/Copy.h"
#include "runtime/device/host/vector/Dropout.h"
#include "runtime/device/host/vector/Multiply.h"
#include "runtime/device/host/vector/Softmax.h"
#include "runtime/device/host/vector/Thin.h"

namespace lfc::runtime::host {

static_assert(blockQueries % lanes == 0 && blockKeys % 4 == 0);

constinit const VectorRoutines LFC_VECTOR_ROUTINES = {
    .name = instructionSet,
    .lanes = lanes,
    .tileRows = tileRows,
    .tileColumns = tileColumns,
    .multiply = multiply<addSingles>,
    .multiplyThin = multiplyThin,
    .copy = copy,
    .transpose = transpose,
    .packPanels = packPanels,
    .drawDropout = drawDropout,
    .advanceSoftmax = advanceSoftmax,
    .takeSoftmax = takeSoftmax,
    .differentiateSoftmax = differentiateSoftmax,
};

} // namespace lfc::runtime::host
