// Runs PTX on the CPU. It follows NVIDIA's PTX ISA and shares nothing with the compiler or its
// emulator, which it is there to check.
//
// It throws a `Fault`, with the line, for
//   - an instruction or a modifier that it does not know;
//   - an access that is misaligned or out of bounds;
//   - a deadlock, which includes a warp that cannot converge for a warp-wide instruction;
//   - a race on shared memory between warps, or with asynchronous work that nobody has waited for;
//   - a missing fence.proxy.async between a store or cp.async and wgmma or TMA;
//   - the use of a register that a wgmma in flight owns.
// Registers and shared memory start as NaNs.
//
// It does not model time, clusters, races on global memory or among one warp's lanes, or the
// rounding inside tensor cores and approximate functions. Blocks run one at a time, in order.

#pragma once

#include "test/ptx/Fault.h"
#include "test/ptx/Launch.h"

#include <memory>

namespace lfc::ptx {

struct Program;

class Module {
public:
  explicit Module(std::string_view text);
  ~Module();

  Counts launch(const std::string &kernel, const Launch &launch) const;

private:
  std::unique_ptr<Program> program;
};

} // namespace lfc::ptx
