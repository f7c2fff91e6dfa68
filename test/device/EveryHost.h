#pragma once

#include "runtime/device/host/HostDevice.h"
#include "runtime/device/host/Machine.h"
#include "test/device/Program.h"

#include <gtest/gtest.h>

namespace lfc::test {

/// Runs the program with each instruction set that this machine has, and hands `check` the arena.
/// Other thread counts must give the same bits.
template <typename Check>
void onEveryHost(Program &program, const Check &check) {
  const schema::Artifact &artifact = program.pack();
  for (const runtime::host::VectorRoutines *routines : runtime::host::supportedRoutines()) {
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
