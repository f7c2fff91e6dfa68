// Runs every test on all six ranks of a job. With --gpus, they are on mock GPUs. With --fail, one
// rank fails instead, and must end them all. With --break-link, its network does.

#include "runtime/support/Error.h"
#include "test/device/Ranks.h"

namespace lfc::test {
namespace {

INSTANTIATE_TEST_SUITE_P(CommunicatingFirst, Ranks,
                         testing::ValuesIn(onGpus ? std::vector{false, true} : std::vector{false}));

/// The failing rank leaves a receive and a send under way that nobody answers.
int failOnOneRank([[maybe_unused]] bool breaksLink) {
  RankProgram program;
  program.addTransfer(Forward, program.zeros(1));
  program.addTransfer(Backward, program.zeros(1));
  auto device = program.open();
  if (job->rank() != 4)
    return runtime::gatherValues(*job, 0).front();
  std::shared_ptr<std::byte> memory = device->allocateHostMemory(4);
  device->invoke({Action::Start, 0, 0});
#ifdef WITH_MOCK_GPUS
  if (breaksLink) {
    mock::linksAreBroken = true;
    device->invoke({Action::Wait, 0, 0});
    device->download(0, {memory.get(), 4});
  }
#endif
  device->invoke({Action::Start, 1, 0});
  throw RunError("a planted failure");
}

int report(const std::exception_ptr &error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception &thrown) {
    std::fprintf(stderr, "%s\n", thrown.what());
  }
  return 7;
}

int runTests(const std::vector<std::string> &arguments) {
  onGpus = std::ranges::count(arguments, "--gpus") > 0;
#ifdef WITH_MOCK_GPUS
  mock::gpu.count = rankCount;
#endif
  RankProgram program;
  append(program.artifact.programs);
  auto read = [&] { return runtime::RunRequest{.artifact = &program.pack(), .output = "ranks"}; };
  auto run = [&](runtime::Job &given) {
    job = &given;
    bool breaksLink = std::ranges::count(arguments, "--break-link") > 0;
    if (breaksLink || std::ranges::count(arguments, "--fail") > 0)
      return failOnOneRank(breaksLink);
    GTEST_FLAG_SET(brief, job->rank() != 0);
    testing::InitGoogleTest();
    return RUN_ALL_TESTS();
  };
  return runtime::runAsRank({arguments, read, run}, report);
}

} // namespace
} // namespace lfc::test

int main(int argc, char **argv) { // NOLINT(bugprone-exception-escape): it fails the test
  return lfc::test::runTests({argv + 1, argv + argc});
}
