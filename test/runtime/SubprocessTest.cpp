#include "runtime/support/Subprocess.h"

#include <gtest/gtest.h>

namespace lfc::test {
namespace {

TEST(Subprocess, PassesInputAndOneVariable) {
  Ended ended = runCommand({"sh", "-c", "cat; echo $HOME >&2; exit 3"}, {},
                           {.input = "in ", .variable = "HOME=elsewhere"});
  EXPECT_EQ(ended.output, "in elsewhere\n");
  EXPECT_EQ(ended.status, 3);
  EXPECT_EQ(ended.signal, 0);
}

TEST(Subprocess, KillsAtTheLimit) {
  Ended ended = runCommand({"sleep", "60"}, std::chrono::seconds(0));
  EXPECT_EQ(ended.signal, SIGKILL);
  EXPECT_EQ(ended.status, 128 + SIGKILL);
}

TEST(Subprocess, ThrowsForAMissingProgram) {
  EXPECT_THROW(runCommand({"/no/such/program"}), NotStarted);
}

} // namespace
} // namespace lfc::test
