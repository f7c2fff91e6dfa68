#include "test/runtime/ToyRun.h"

#include "test/runtime/ThreadJob.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <sstream>

namespace lfc::test {
namespace {

/// Ranks that share a process may put back each other's handlers; this puts back the process's.
struct SignalActions {
  SignalActions() {
    for (int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGXFSZ})
      sigaction(number, nullptr, &actions[number]);
  }
  ~SignalActions() {
    for (const auto &[number, action] : actions)
      sigaction(number, &action, nullptr);
  }

  std::map<int, struct sigaction> actions;
};

} // namespace

ToyRun::ToyRun() {
  unsetenv("SLURM_JOB_END_TIME");
  options.model = temp / "model";
  options.output = temp / "out";
  options.steps = 6;
  options.data.paths = {{temp / "data"}};
  options.data.shuffle = false;
  options.optimizer.lr = 0.1;
  options.optimizer.schedule = runtime::Schedule::Constant;
  options.recipe = "model: toy\n";
  writeModel(0);
  writeTokens(temp / "data", counting(43));
}

void ToyRun::writeModel(float logit) {
  put(options.model / "config.json", shape.config);
  writeRawSafetensors(
      options.model / "model.safetensors",
      {{toyParameter, "F32", {toyVocabulary}, bytesOf(std::vector(toyVocabulary, logit))}});
}

runtime::Outcome ToyRun::run() {
  auto ranks = static_cast<int>(shape.pipelineRanks * shape.replicas);
  for (int rank = 0; rank < ranks; ++rank) {
    journalOf(rank).microBatches.clear();
    journalOf(rank).updates.clear();
    journalOf(rank).actions.clear();
  }
  auto keepLog = [&](std::FILE *file) {
    log.resize(std::ftell(file));
    std::fseek(file, 0, SEEK_SET);
    log.resize(std::fread(log.data(), 1, log.size(), file));
    std::fclose(file);
  };
  std::unique_ptr<std::FILE, decltype(keepLog)> file(std::tmpfile(), keepLog);
  auto open = [&](const schema::Artifact &artifact, runtime::Job &job) {
    return openToyDevice(artifact, job, journalOf(job.rank()));
  };
  schema::ArtifactT toy = toyArtifact(shape);
  if (adjustArtifact)
    adjustArtifact(toy);
  auto artifact = runtime::ArtifactFile::fromBytes(packArtifact(toy), "toy");
  if (ranks == 1)
    return runtime::train(artifact, options, {.openDevice = open, .log = file.get()});

  SignalActions restored;
  std::vector<runtime::Outcome> outcomes(ranks);
  runRanks(ranks, [&](runtime::Job &job) {
    runtime::RunOptions own = options;
    if (adjustRank)
      adjustRank(job.rank(), own);
    outcomes[job.rank()] =
        runtime::train(artifact, own, {.openDevice = open, .log = file.get(), .job = &job});
  });
  EXPECT_EQ(std::ranges::count(outcomes, outcomes[0]), ranks);
  return outcomes[0];
}

std::string ToyRun::refusal() {
  auto before = snapshot(temp.path());
  std::string message = errorOf([&] { run(); });
  EXPECT_TRUE(snapshot(temp.path()) == before) << "files changed, with: " << message;
  return message;
}

std::vector<double> ToyRun::metric(const std::string &key) const {
  std::istringstream lines(get(options.output / "metrics.jsonl"));
  std::vector<double> values;
  for (std::string line; std::getline(lines, line);) {
    nlohmann::json record = nlohmann::json::parse(line);
    if (!record.contains(key))
      continue;
    const nlohmann::json &value = record[key];
    values.push_back(value.is_null() ? NAN : value == true ? 1 : value.get<double>());
  }
  return values;
}

std::vector<std::string> ToyRun::outputs() const {
  std::vector<std::string> names;
  for (const fs::directory_entry &entry : fs::directory_iterator(options.output))
    if (std::string name = entry.path().filename();
        name != "metrics.jsonl" && name != "tensorboard" && name != ".lock")
      names.push_back(name);
  std::ranges::sort(names);
  return names;
}

std::vector<int32_t> ToyRun::sequenceStarts(int rank) {
  std::vector<int32_t> starts;
  for (const ToyJournal::MicroBatch &batch : journalOf(rank).microBatches)
    for (size_t first = 0; first < batch.tokens.size(); first += shape.seqLength)
      if (batch.targets[first] >= 0)
        starts.push_back(batch.tokens[first]);
  return starts;
}

float ToyRun::scalar(size_t update, std::string_view name) const {
  return journal.updates.at(update)[name];
}

void ToyRun::terminateAt(uint32_t step) {
  journal.afterUpdate = [step](uint32_t current) {
    if (current == step)
      std::raise(SIGTERM);
  };
}

} // namespace lfc::test
