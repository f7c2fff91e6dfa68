#pragma once

#include "runtime/device/host/HostDevice.h"
#include "runtime/device/host/Machine.h"
#include "test/device/Program.h"

#include <gtest/gtest.h>

namespace lfc::runtime::host {
extern const PairRoutines modelledPairs;
} // namespace lfc::runtime::host

namespace lfc::test {

/// What this machine can run, and for matmuls of bf16 a model of AVX512-BF16 too.
inline std::vector<const runtime::host::VectorRoutines *> everyHost(bool multipliesBf16) {
  using namespace runtime::host;
  static const VectorRoutines model = withPairs(baselineRoutines, modelledPairs, "modelled pairs");
  std::vector<const VectorRoutines *> all = supportedRoutines();
  if (multipliesBf16)
    all.push_back(&model);
  return all;
}

/// Runs the program with each instruction set that this machine has, and hands `check` the arena.
/// Other thread counts must give the same bits.
template <typename Check>
void onEveryHost(Program &program, const Check &check, bool multipliesBf16 = false) {
  const schema::Artifact &artifact = program.pack();
  for (const runtime::host::VectorRoutines *routines : everyHost(multipliesBf16)) {
    SCOPED_TRACE(routines->name);
    Memory result = program.run(*runtime::host::openHostDevice(artifact, *routines, 1));
    check(result);
    for (int threads : {2, 7})
      EXPECT_TRUE(program.run(*runtime::host::openHostDevice(artifact, *routines, threads)) ==
                  result)
          << threads << " threads give other bits than one";
  }
}

} // namespace lfc::test
