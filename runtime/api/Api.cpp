#include "runtime/api/lfc.h"

#include "runtime/device/gpu/Finish.h"
#include "runtime/recipe/Recipe.h"
#include "runtime/train/Session.h"

#include <deque>

using namespace lfc;

// NOLINTBEGIN(readability-identifier-naming)
struct lfc_trainer {
  // NOLINTEND(readability-identifier-naming)
  explicit lfc_trainer(const fs::path &file)
      : artifact(runtime::ArtifactFile::load(file)), settings(file.stem()) {
    if (runtime::isUnfinished(*artifact))
      throw InputError("the kernels of {0} are still source; run `lfc-run {0} --finish` once",
                       file.string());
    settings.addText(artifact->recipe()->str(), "the recipe in " + file.string());
    settings.fixCompileKeys(file);
  }

  void set(const std::string &key, const std::string &value) {
    if (session)
      throw InputError("{} cannot be set, as the run has started", key);
    for (const char *unused : {"data", "eval", "epochs", "time_limit", "timeout", "restarts",
                               "checkpoint.every", "checkpoint.background"})
      if (key == unused || key.starts_with(unused + std::string(".")))
        throw InputError("{} has no effect here, where the caller feeds, steps and saves", key);
    recipe::Settings changed = settings;
    changed.addArguments({key + '=' + value});
    changed.read();
    settings = std::move(changed);
    hasOutput |= key == "output";
  }

  runtime::Session &started() {
    if (session)
      return *session;
    recipe::Recipe recipe = settings.read();
    recipe::findLocalModel(recipe);
    recipe.run.model = runtime::findModelFolder(recipe.run.model);
    if (!hasOutput)
      recipe.run.output.clear();
    session = std::make_unique<runtime::Session>(*artifact, recipe.run);
    metrics = {{"step", session->position().step}, {"total_tokens", session->position().tokens}};
    return *session;
  }

  void step() {
    runtime::StepRecord record = started().step();
    metrics = {{"step", record.step},          {"loss", record.loss},
               {"grad_norm", record.gradNorm}, {"lr", record.learningRate},
               {"tokens", record.tokens},      {"total_tokens", record.totalTokens},
               {"seconds", record.seconds},    {"device_bytes", record.deviceBytes},
               {"skipped", record.skipped}};
    metrics.emplace_back("input_tokens", record.inputTokens);
    metrics.emplace_back("padding", record.padding);
    for (const runtime::Metric &metric : record.metrics)
      metrics.emplace_back(metric.name, metric.value);
  }

  const runtime::TensorTable::Entry &tensor(std::string_view name) {
    for (const runtime::TensorTable::Entry &entry : started().tensors())
      if (entry.name == name || std::ranges::count(entry.aliases, name) > 0)
        return entry;
    throw InputError("there is no tensor {}; their names are a checkpoint's, such as {}", name,
                     session->tensors().front().name);
  }

  runtime::ArtifactFile artifact;
  recipe::Settings settings;
  bool hasOutput = false;
  std::unique_ptr<runtime::Session> session;
  /// The names are string literals.
  std::vector<std::pair<std::string_view, double>> metrics;
  std::deque<std::string> savedPaths;
};

namespace {

thread_local std::string lastError;

bool areGiven(const auto *...arguments) { return (arguments && ...); }

/// No exception may reach C.
lfc_status guarded(bool hasArguments, const auto &body) noexcept try {
  if (!hasArguments)
    throw InputError("an argument is NULL");
  body();
  return LFC_OK;
} catch (const std::exception &error) {
  lastError = error.what();
  return dynamic_cast<const InputError *>(&error) ? LFC_BAD_INPUT : LFC_FAILED;
}

} // namespace

const char *lfc_version() { return LFC_VERSION; }

const char *lfc_last_error() { return lastError.c_str(); }

lfc_status lfc_load(const char *artifact, lfc_trainer **trainer) {
  if (trainer)
    *trainer = nullptr;
  return guarded(areGiven(artifact, trainer), [&] { *trainer = new lfc_trainer(artifact); });
}

void lfc_close(lfc_trainer *trainer) { delete trainer; }

lfc_status lfc_set_option(lfc_trainer *trainer, const char *key, const char *value) {
  return guarded(areGiven(trainer, key, value), [&] { trainer->set(key, value); });
}

lfc_status lfc_start(lfc_trainer *trainer) {
  return guarded(areGiven(trainer), [&] { trainer->started(); });
}

lfc_status lfc_batch_shape(const lfc_trainer *trainer, size_t *sequences, size_t *length) {
  return guarded(areGiven(trainer, sequences, length), [&] {
    *sequences = trainer->artifact->global_batch_size();
    *length = trainer->artifact->seq_length();
  });
}

lfc_status lfc_feed(lfc_trainer *trainer, const int32_t *tokens, const int32_t *targets,
                    size_t sequences) {
  return guarded(areGiven(trainer, tokens, targets), [&] {
    size_t count = std::min<size_t>(sequences, INT32_MAX) * trainer->artifact->seq_length();
    trainer->started().feed({tokens, count}, {targets, count});
  });
}

lfc_status lfc_step(lfc_trainer *trainer) {
  return guarded(areGiven(trainer), [&] { trainer->step(); });
}

lfc_status lfc_get_metric(lfc_trainer *trainer, const char *name, double *value) {
  return guarded(areGiven(trainer, name, value), [&] {
    trainer->started();
    for (auto [key, found] : trainer->metrics)
      if (key == name) {
        *value = found;
        return;
      }
    throw InputError("there is no metric {}, or no step has been taken yet", name);
  });
}

lfc_status lfc_metric_name(lfc_trainer *trainer, size_t index, const char **name) {
  return guarded(areGiven(trainer, name), [&] {
    trainer->started();
    *name = index < trainer->metrics.size() ? trainer->metrics[index].first.begin() : nullptr;
  });
}

lfc_status lfc_tensor_name(lfc_trainer *trainer, size_t index, const char **name) {
  return guarded(areGiven(trainer, name), [&] {
    const auto &tensors = trainer->started().tensors();
    *name = index < tensors.size() ? tensors[index].name.c_str() : nullptr;
  });
}

lfc_status lfc_tensor_shape(lfc_trainer *trainer, const char *name, const int64_t **sizes,
                            size_t *rank) {
  return guarded(areGiven(trainer, name, sizes, rank), [&] {
    const runtime::Shape &shape = trainer->tensor(name).shape;
    *sizes = shape.data();
    *rank = shape.size();
  });
}

lfc_status lfc_read_tensor(lfc_trainer *trainer, const char *name, float *values, size_t count) {
  return guarded(areGiven(trainer, name, values), [&] {
    const runtime::TensorTable::Entry &tensor = trainer->tensor(name);
    if (count != runtime::elementCount(tensor.shape))
      throw InputError("{} has {} elements, but count is {}", name,
                       runtime::elementCount(tensor.shape), count);
    trainer->session->read(tensor, {values, count});
  });
}

lfc_status lfc_save(lfc_trainer *trainer, const char **path) {
  return guarded(areGiven(trainer), [&] {
    trainer->savedPaths.push_back(trainer->started().save());
    if (path)
      *path = trainer->savedPaths.back().c_str();
  });
}
