#include "codegen/gpu/SimtCall.h"

#include "codegen/gpu/simt/Simt.h"

#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using llvm::formatv;

namespace lfc::codegen {

SimtCall::SimtCall(Operation *op, StringRef results, function_ref<std::string(Value)> nameOf) {
  auto names = [&](ValueRange values) { return llvm::join(llvm::map_range(values, nameOf), ", "); };
  auto numbers = [](ArrayRef<int64_t> values) {
    return formatv("{0}", llvm::make_range(values.begin(), values.end())).str();
  };
  auto described = [&](Value array, Value start, ArrayRef<int64_t> layout,
                       ArrayRef<int64_t> steps) {
    return array ? formatv("{{{0}, {1}, {{{2}}}", names({array, start}), numbers(layout),
                           numbers(steps))
                       .str()
                 : "{}";
  };
  std::string operands = names(op->getOperands());
  statement =
      TypeSwitch<Operation *, std::string>(op)
          .Case(
              [&](simt::PackOp) { return formatv("{0}[0] = pack({1});", results, operands).str(); })
          .Case([&](simt::MmaOp mma) {
            initial = mma.getC();
            return formatv("mma({0}, {{{1}}, {{{2}}{3});", results, names(mma.getA()),
                           names(mma.getB()), mma.getFp8() ? ", true" : "")
                .str();
          })
          .Case([&](simt::LdmatrixOp load) {
            return formatv("ldmatrix({0}, {1}, {2}, {3}, __LINE__);", results, op->getNumResults(),
                           operands, load.getTransposed())
                .str();
          })
          .Case([&](simt::CopyAsyncOp) { return "copies.start(" + operands + ");"; })
          .Case([&](simt::CommitCopiesOp) { return "copies.commit();"; })
          .Case([&](simt::WaitCopiesOp wait) {
            return formatv("copies.wait({0});", wait.getPending()).str();
          })
          .Case([&](simt::WgmmaOp mma) {
            if (!mma.getOverwrites())
              initial = mma.getC();
            return formatv(
                       "wgmma({0}, {1}, {2}, {{{{{3}}}, {4}, {5}, {6}, __LINE__);", results,
                       op->getNumResults(), mma.getBSteps().size(), names(mma.getAWords()),
                       described(mma.getA(), mma.getAStart(), mma.getALayout(), mma.getASteps()),
                       described(mma.getB(), mma.getBStart(), mma.getBLayout(), mma.getBSteps()),
                       mma.getFp8())
                .str();
          })
          .Case([&](simt::TmaLoadOp load) {
            ValueRange coordinates = load.getCoordinates();
            return formatv("tmaLoad({0}, {{{1}, {{{2}}, {{{3}}, {{{4}}, {{{5}}});",
                           names(op->getOperands().drop_back(coordinates.size())),
                           coordinates.size(), names(coordinates), numbers(load.getSizes()),
                           numbers(load.getStrides()), numbers(load.getBox()))
                .str();
          })
          .Case([&](simt::BarrierInitOp) { return "mbarrierInit(" + operands + ");"; })
          .Case([&](simt::BarrierExpectOp expect) {
            return formatv("mbarrierExpect({0}, {1});", operands, expect.getBytes()).str();
          })
          .Case([&](simt::BarrierWaitOp) { return "mbarrierWait(" + operands + ");"; })
          // The others order work that the emulator does at once.
          .Default(std::string());
}

} // namespace lfc::codegen
