#include "runtime/checkpoint/RunFolder.h"

#include "runtime/checkpoint/Checkpoint.h"
#include "runtime/ranks/Agreement.h"
#include "runtime/support/Error.h"
#include "runtime/weights/AdapterFolder.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <fstream>

namespace fs = std::filesystem;

namespace lfc::runtime {
namespace {

constexpr std::string_view namePrefix = "checkpoint-";
/// These hold the checkpoint that is being written, and those that are being deleted.
constexpr const char *scratchName = ".checkpoint.partial", *trashName = ".checkpoint.removed";
constexpr const char *keepMarker = "keep", *scoresName = ".reference-scores";

std::string checkpointName(uint64_t step) { return fmt::format("{}{}", namePrefix, step); }

std::optional<uint64_t> stepInName(const std::string &name) {
  uint64_t step = 0;
  if (name.starts_with(namePrefix))
    std::from_chars(name.data() + namePrefix.size(), name.data() + name.size(), step);
  return name == checkpointName(step) ? std::optional(step) : std::nullopt;
}

std::vector<uint64_t> listSteps(const fs::path &folder) {
  std::error_code error;
  fs::directory_iterator entries(folder, error);
  if (error && error != std::errc::no_such_file_or_directory)
    throw InputError("cannot use {} as a run's folder: {}", folder.string(), error.message());
  std::vector<uint64_t> steps;
  for (const fs::directory_entry &entry : entries)
    if (std::optional<uint64_t> step = stepInName(entry.path().filename()))
      steps.push_back(*step);
  std::ranges::sort(steps, std::greater());
  return steps;
}

void namingTheFile(const std::function<void()> &work) try {
  work();
} catch (const fs::filesystem_error &error) {
  throw RunError("cannot write {}: {}", error.path1().string(), error.code().message());
}

/// A marker that is there may hold someone's note.
void markToStay(const fs::path &checkpoint) {
  if (isFile(checkpoint / keepMarker))
    return;
  writeFile(checkpoint / keepMarker, "");
  syncFolder(checkpoint);
}

bool isMilestone(uint64_t step, std::optional<uint64_t> keepEvery) {
  return keepEvery && *keepEvery > 0 && step % *keepEvery == 0;
}

/// The first release marked no milestone, so only the recipe that it wrote tells of one.
std::optional<uint64_t> recordedKeepEvery(const fs::path &checkpoint) {
  constexpr std::string_view key = "  keep_every: ";
  std::ifstream recipe(checkpoint / recipeFile);
  uint64_t period = 0;
  for (std::string line; std::getline(recipe, line);)
    if (line.starts_with(key))
      std::from_chars(line.data() + key.size(), line.data() + line.size(), period);
  return period > 0 ? std::optional(period) : std::nullopt;
}

bool holdsForeignMetrics(const fs::path &file) {
  std::ifstream stream;
  if (isFile(file))
    stream.open(file);
  std::string line;
  // A full disk or a power cut may have torn a run's only line.
  if (!std::getline(stream, line) || (stream.eof() && isFile(file.parent_path() / ".lock")))
    return false;
  return !line.starts_with(R"({"step": )") || line.find(R"("grad_norm": )") == std::string::npos ||
         line.find(R"("device_bytes": )") == std::string::npos;
}

void checkNothingIsForeign(const fs::path &metrics, const fs::path &final) {
  if (holdsForeignMetrics(metrics))
    throw InputError("output: {} is not lfc's, and the run would overwrite it; move it away, or "
                     "name another output",
                     metrics.string());
  std::error_code error;
  fs::file_status status = fs::symlink_status(final, error);
  fs::path target = fs::read_symlink(final, error) / "";
  if (fs::exists(status) && !stepInName(target.parent_path().filename()))
    throw InputError("output: {} must be a link to a checkpoint, but {}; move it away, or name "
                     "another output",
                     final.string(),
                     fs::is_symlink(status) ? "leads to " + target.string() : "is not a link");
}

} // namespace

RunFolder::RunFolder(fs::path path, Job &job, Log &log)
    : folder(std::move(path)), job(job), log(log) {
  saved = listOnFirstRank(job, [&] {
    lock = std::make_unique<RunLock>(folder, log);
    std::vector<uint64_t> steps = listSteps(folder);
    checkNothingIsForeign(metricsPath(), folder / "final");
    return steps;
  });
}

void RunFolder::checkRolloutsAreOwn() {
  onFirstRank(job, [&] {
    std::ifstream stream(rolloutsPath());
    std::string line;
    // A run makes its metrics.jsonl first, and a kill may have torn its only line.
    if (std::getline(stream, line) &&
        ((!isFile(metricsPath()) && saved.empty()) ||
         (!stream.eof() && line.find(R"("completion_ids": )") == std::string::npos)))
      throw InputError("output: {} is not this run's, which would overwrite it; move it away, or "
                       "name another output",
                       rolloutsPath().string());
  });
}

void RunFolder::change(const std::function<void()> &work) {
  onFirstRank(job, [&] {
    checkHeld();
    namingTheFile(work);
  });
}

void RunFolder::claim(RunLock::WhenLost whenLost) {
  onFirstRank(job, [&] {
    if (lock->isClaimed())
      return;
    std::error_code error;
    fs::create_directories(folder, error);
    if (!error && access(folder.c_str(), W_OK) != 0)
      error.assign(errno, std::generic_category());
    if (error)
      throw InputError("output: cannot write to {}: {}; name another output", folder.string(),
                       error.message());
    lock->claim(whenLost);
    if (listSteps(folder) != saved)
      throw InputError("output: another run wrote to {} while this one started; run it again",
                       folder.string());
  });
}

void RunFolder::tidy(std::span<const uint64_t> damaged, std::optional<uint64_t> keepEvery) {
  change([&] {
    fs::remove_all(folder / scratchName);
    std::error_code ignored; // a reader may hold the trash, and this job's ranks their heartbeats
    fs::remove_all(folder / trashName, ignored);
    for (const fs::directory_entry &entry : fs::directory_iterator(folder))
      if (entry.path().filename().string().starts_with(heartbeatsPrefix))
        fs::remove_all(entry.path(), ignored);
  });
  for (uint64_t step : damaged)
    setAside(step);
  change([&] {
    for (uint64_t step : saved)
      if (fs::path own = checkpointPath(step);
          isMilestone(step, keepEvery) || isMilestone(step, recordedKeepEvery(own)))
        keepCheckpoint(own);
  });
}

fs::path RunFolder::checkpointPath(uint64_t step) const { return folder / checkpointName(step); }

std::optional<uint64_t> RunFolder::roomOnDisk() const {
  std::error_code error;
  fs::path existing = fs::absolute(folder, error);
  while (!fs::exists(existing, error) && existing.has_relative_path())
    existing = existing.parent_path();
  fs::space_info space = fs::space(existing, error);
  if (error || space.capacity == 0) // as some file systems in user space say
    return std::nullopt;
  for (const char *name : {scratchName, trashName})
    for (const auto &entry : fs::recursive_directory_iterator(folder / name, error))
      space.available += entry.is_regular_file(error) ? entry.file_size(error) : 0;
  return space.available;
}

bool RunFolder::isFinal(uint64_t step) const {
  return holdsOnFirstRank(job, [&] {
    std::error_code error;
    return fs::equivalent(folder / "final", checkpointPath(step), error);
  });
}

// No draft has the path of one that was published: another host, which caches names, could still
// find the earlier checkpoint there, and write into it.
fs::path RunFolder::draftPath(uint64_t step) const {
  return folder / scratchName / checkpointName(step);
}

fs::path RunFolder::beginDraft(uint64_t step) {
  change([&] {
    fs::remove_all(folder / scratchName); // what a failed save left would be appended to
    fs::create_directories(draftPath(step) / optimizerFolder);
  });
  return draftPath(step);
}

void RunFolder::publishDraft(uint64_t step, std::optional<uint64_t> keepEvery) const {
  checkHeld();
  namingTheFile([&] {
    if (isMilestone(step, keepEvery))
      markToStay(draftPath(step));
    fs::rename(draftPath(step), checkpointPath(step));
    fs::remove(folder / scratchName);
    syncFolder(folder);
    std::error_code ignored;
    fs::remove_all(folder / scoresName, ignored);
  });
}

void RunFolder::discardDraft() const {
  std::error_code ignored;
  if (!lock->isLost())
    fs::remove_all(folder / scratchName, ignored);
}

fs::path RunFolder::scoresPath(uint64_t identity) const {
  return folder / scoresName / fmt::format("{:016x}", identity);
}

void RunFolder::saveScores(uint64_t identity, const std::function<void(const fs::path &)> &write) {
  change([&] {
    fs::path draft = folder / scratchName;
    fs::remove_all(draft);
    createFolder(draft);
    write(draft);
    for (const fs::directory_entry &entry : fs::recursive_directory_iterator(draft)) {
      fs::path target = scoresPath(identity) / entry.path().lexically_relative(draft);
      if (entry.is_directory())
        fs::create_directories(target);
      else
        fs::rename(entry.path(), target);
    }
    fs::remove_all(draft);
  });
}

std::vector<uint64_t> RunFolder::surplus(uint64_t keep, std::optional<uint64_t> keepEvery) const {
  return listOnFirstRank(job, [&] {
    std::vector<uint64_t> steps;
    for (size_t index = keep - 1; index < saved.size(); ++index) {
      uint64_t step = saved[index];
      if (!isMilestone(step, keepEvery) && !isFile(checkpointPath(step) / keepMarker))
        steps.push_back(step);
    }
    return steps;
  });
}

std::string RunFolder::remove(uint64_t step) const {
  checkHeld();
  if (isFile(checkpointPath(step) / keepMarker)) // since it was found to be surplus
    return "";
  std::error_code error;
  fs::path trash = folder / trashName;
  fs::create_directory(trash, error);
  if (!error)
    fs::rename(checkpointPath(step), trash / checkpointName(step), error);
  if (error && error != std::errc::no_such_file_or_directory)
    return fmt::format("cannot remove {}: {}", checkpointPath(step).string(), error.message());
  fs::remove_all(trash, error);
  return error ? fmt::format("cannot remove {}: {}", trash.string(), error.message()) : "";
}

void RunFolder::setAside(uint64_t step) {
  std::erase(saved, step);
  change([&] {
    if (!fs::exists(fs::symlink_status(checkpointPath(step))))
      return;
    fs::path aside = folder / (checkpointName(step) + ".damaged");
    for (int number = 2; fs::exists(fs::symlink_status(aside)); ++number)
      aside = folder / fmt::format("{}.damaged-{}", checkpointName(step), number);
    fs::rename(checkpointPath(step), aside);
    log.note("moved the damaged {} to {}", checkpointName(step), aside.string());
  });
}

void RunFolder::markFinal(uint64_t step) {
  change([&] {
    markToStay(checkpointPath(step));
    fs::remove(folder / "final");
    fs::create_directory_symlink(checkpointName(step), folder / "final");
    syncFolder(folder);
  });
}

void RunFolder::clearFinal() {
  change([&] {
    keepCheckpoint(folder / "final"); // the first release did not mark it
    fs::remove(folder / "final");
  });
}

std::optional<fs::path> findCheckpoint(const fs::path &path) {
  if (Checkpoint::isAt(path))
    return path;
  std::vector<uint64_t> steps = listSteps(path);
  if (steps.empty())
    return std::nullopt;
  return path / checkpointName(steps.front());
}

fs::path findTrainedFolder(const fs::path &path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored))
    return path;
  if (Checkpoint::isAt(path))
    return fs::is_symlink((path / "").parent_path(), ignored) ? fs::canonical(path) : path;
  // Other trainers leave their model beside folders that are named as checkpoints are.
  fs::path newest = findCheckpoint(path).value_or(path);
  bool holdsModel = isFile(path / "config.json") || isAdapterFolder(path);
  return holdsModel && !Checkpoint::isAt(newest) ? path : newest;
}

fs::path findModelFolder(const fs::path &path) {
  fs::path found = findTrainedFolder(path);
  return isAdapterFolder(found) && isFile(path / "config.json") ? path : found;
}

void keepCheckpoint(const fs::path &path) {
  if (Checkpoint::isAt(path) && stepInName(fs::canonical(path).filename()))
    markToStay(path);
}

} // namespace lfc::runtime
