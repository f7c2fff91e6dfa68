// Slow disks, full disks, failing reads and network file systems' locks.

#include "runtime/checkpoint/RunLock.h"
#include "runtime/data/WatchedFile.h"
#include "test/runtime/ToyRun.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

namespace {
std::atomic<int> failingReads;
std::atomic<bool> lacksLocks, isDiskStalled, isDeletionRefused;
} // namespace

// These take the C library's place, in this program.
extern "C" {
ssize_t pread(int file, void *buffer, size_t bytes, off_t offset) {
  if (failingReads > 0) {
    errno = --failingReads % 2 ? EIO : ESTALE;
    return -1;
  }
  return syscall(SYS_pread64, file, buffer, bytes, offset);
}

int flock(int file, int operation) noexcept {
  errno = ENOSYS;
  return lacksLocks ? -1 : static_cast<int>(syscall(SYS_flock, file, operation));
}

int unlinkat(int folder, const char *name, int flags) noexcept {
  errno = EBUSY;
  return isDeletionRefused ? -1 : static_cast<int>(syscall(SYS_unlinkat, folder, name, flags));
}

int fsync(int file) {
  isDiskStalled.wait(true);
  return static_cast<int>(syscall(SYS_fsync, file));
}
}

namespace lfc::test {
namespace {

class Survival : public ToyRun {
protected:
  ~Survival() override { failingReads = 0, lacksLocks = false, isDeletionRefused = false; }

  /// As a run on another machine leaves it.
  void writeForeignNote(int beat) {
    fs::create_directories(options.output);
    Descriptor file(open((options.output / ".lock").c_str(), O_WRONLY | O_CREAT, 0666));
    std::string note = fmt::format("{:x<36} {:y<15} {:010}\n", "", "", beat);
    ASSERT_EQ(write(file.get(), note.data(), note.size()), 64);
  }
};

TEST_F(Survival, TrainingGoesOnWhileTheDiskStalls) {
  options.checkpoint = {.everySteps = 3, .keep = 9};
  journal.afterUpdate = [&](uint32_t step) {
    EXPECT_FALSE(fs::exists(options.output / "checkpoint-3"));
    isDiskStalled = step >= 3 && step < 6; // a save that waited for it would never end
    isDiskStalled.notify_all();
  };
  run();

  journal.afterUpdate = nullptr;
  fs::path first = std::exchange(options.output, temp / "streamed");
  options.checkpoint.inBackground = false;
  run();
  for (const char *file : {"model.safetensors", "optimizer/state.safetensors", "lfc_state.json"})
    EXPECT_EQ(get(first / "checkpoint-3" / file), get(options.output / "checkpoint-3" / file));
}

TEST_F(Survival, ARunThatTheDiskCannotHoldIsRefused) {
  options.steps = INT32_MAX;
  options.checkpoint.keepEvery = 1;
  EXPECT_THAT(refusal(), testing::HasSubstr("needs room for 2147483647 more checkpoints"));
}

// As on NFS, while a reader has one of its files open.
TEST_F(Survival, ACheckpointThatCannotBeDeletedStopsNothing) {
  options.checkpoint = {.everySteps = 3, .keep = 1};
  isDeletionRefused = true;
  EXPECT_EQ(run(), runtime::Outcome::Done);
  EXPECT_THAT(log, testing::HasSubstr("warning: cannot remove"));
  EXPECT_FALSE(fs::exists(options.output / "checkpoint-3"));

  isDeletionRefused = false;
  options.steps = options.steps.value_or(0) + 1;
  EXPECT_EQ(run(), runtime::Outcome::Done);
  EXPECT_FALSE(fs::exists(options.output / ".checkpoint.removed"));
}

TEST_F(Survival, AReadIsTriedAgain) {
  put(temp / "file", "text");
  failingReads = 2;
  EXPECT_EQ(readFile(temp / "file"), "text");
  failingReads = 100;
  EXPECT_THAT(errorOf([&] { readFile(temp / "file"); }), testing::HasSubstr("Input/output error"));
  EXPECT_EQ(failingReads, 95);
}

TEST_F(Survival, ALiveRunOnAnotherHostKeepsItsFolder) {
  writeForeignNote(0);
  Ticker other(std::chrono::milliseconds(50),
               [&, beat = 0]() mutable { writeForeignNote(++beat); });
  for (bool withoutLocks : {false, true}) {
    lacksLocks = withoutLocks;
    EXPECT_THAT(errorOf([&] { run(); }), testing::HasSubstr("another run is using"));
  }
}

TEST_F(Survival, ADeadHostsLockBlocksNobody) {
  writeForeignNote(0);
  Descriptor stale(open((options.output / ".lock").c_str(), O_RDWR));
  ASSERT_EQ(flock(stale.get(), LOCK_EX), 0);
  EXPECT_EQ(run(), runtime::Outcome::Done);
  EXPECT_THAT(log, testing::HasSubstr("waiting up to 15 s"));
  EXPECT_EQ(get(options.output / ".lock"), "");
}

TEST_F(Survival, ARunThatIsStillLoadingLeavesNoLock) {
  run();
  Log silent(nullptr);
  runtime::RunLock loading(options.output, silent);
  Descriptor other(open((options.output / ".lock").c_str(), O_RDWR));
  ASSERT_EQ(flock(other.get(), LOCK_EX | LOCK_NB), 0);
  EXPECT_THAT(errorOf([&] { loading.claim(runtime::RunLock::WhenLost::FailChecks); }),
              testing::HasSubstr("another run is using"));
}

TEST_F(Survival, NothingOfAnothersIsOverwritten) {
  for (const char *name : {"metrics.jsonl", ".lock"}) {
    put(options.output / name, "{\"step\": 1, \"accuracy\": 0.9}\n");
    EXPECT_THAT(refusal(), testing::HasSubstr(std::string(name) + " is not lfc's"));
    fs::remove(options.output / name);
  }
  fs::create_directory_symlink(options.model, options.output / "final");
  EXPECT_THAT(refusal(), testing::HasSubstr("must be a link to a checkpoint"));
  options.output = options.model;
  EXPECT_THAT(refusal(), testing::HasSubstr("holds a model"));
}

TEST_F(Survival, ARunLeavesTheFolderThatTookItsOwnsPlaceAlone) {
  options.checkpoint = {.everySteps = 1, .keep = 1, .inBackground = false};
  journal.afterUpdate = [&](uint32_t step) {
    if (step != 2)
      return;
    fs::rename(options.output, temp / "moved");
    put(options.output / "checkpoint-1/mine", "");
  };
  auto goOn = [&] {
    std::fputs(errorOf<RunError>([&] { run(); }).c_str(), stderr);
    std::_Exit(1);
  };
  EXPECT_EXIT(goOn(), testing::ExitedWithCode(1), "was moved or deleted");
  EXPECT_THAT(outputs(), testing::ElementsAre("checkpoint-1"));
  EXPECT_TRUE(fs::exists(options.output / "checkpoint-1/mine"));
}

TEST_F(Survival, TokensThatChangeEndTheRunBeforeItSaves) {
  options.checkpoint = {.everySteps = 2, .inBackground = false};
  auto overwrite = [&](int32_t token) {
    Descriptor file(open((temp / "data.bin").c_str(), O_WRONLY));
    ASSERT_EQ(write(file.get(), &token, sizeof token), sizeof token);
    fs::last_write_time(temp / "data.bin", fs::file_time_type(std::chrono::seconds(token)));
  };
  journal.afterUpdate = [&](uint32_t step) { overwrite(step < 4 ? 0 : 1); }; // it is 0 already
  EXPECT_THAT(errorOf<RunError>([&] { run(); }), testing::HasSubstr("data.bin changed during"));
  EXPECT_THAT(outputs(), testing::ElementsAre("checkpoint-2"));
}

TEST_F(Survival, TokensThatAreCutOffEndTheRunWithAMessage) {
  auto readOn = [&] {
    runtime::WatchedFile file(temp / "data.bin");
    fs::resize_file(temp / "data.bin", 0);
    std::_Exit(static_cast<int>(*file.data()));
  };
  EXPECT_EXIT(readOn(), testing::ExitedWithCode(1), "data.bin changed during");
}

TEST_F(Survival, ARunThatHasLostItsFolderEnds) {
  auto loseIt = [&] {
    fs::create_directories(options.output);
    Log silent(nullptr);
    runtime::RunLock lock(options.output, silent);
    lock.claim(runtime::RunLock::WhenLost::EndProcess);
    writeForeignNote(0);
    pause();
  };
  EXPECT_EXIT(loseIt(), testing::ExitedWithCode(1), "another run has taken over");
}

} // namespace
} // namespace lfc::test
