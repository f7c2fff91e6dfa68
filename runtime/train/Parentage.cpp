// The model that a run starts from may be another run's checkpoint, which that run follows with
// newer ones and then prunes.

#include "runtime/train/Start.h"

#include "runtime/checkpoint/Checkpoint.h"
#include "runtime/ranks/Agreement.h"
#include "runtime/weights/AdapterFolder.h"

namespace lfc::runtime {
namespace {

bool isSameFolder(const fs::path &one, const fs::path &other) {
  std::error_code ignored;
  return fs::equivalent(one, other, ignored);
}

void checkOutputIsNoModel(const RunOptions &options) {
  const fs::path &output = options.output;
  if (isSameFolder(output, options.model) || hasSafetensors(output, "model") ||
      hasSafetensors(output, "adapter_model"))
    throw InputError("output: {} holds a model, which would be mistaken for the trained one; name "
                     "a folder of its own, such as {}",
                     output.string(), (output / "run").string());
}

fs::path findParent(const fs::path &model, const RunFolder &folder) try {
  if (!Checkpoint::isAt(model))
    return model;
  // The first release let a run write into its model's folder.
  if (isSameFolder(model / "..", folder.path()) && isFile(folder.path() / "config.json"))
    return folder.path();
  fs::path newest = folder.checkpointPath(folder.steps().front());
  if (!isAdapterFolder(newest))
    return model;
  fs::path base = readAdapterConfig(newest).base;
  bool isSibling = Checkpoint::isAt(base) && isSameFolder(base / "..", model / "..");
  return isSibling && !isSameFolder(base, model) ? base : model;
} catch (const InputError &) { // the resume finds that checkpoint damaged
  return model;
}

} // namespace

RunOptions withOwnParent(RunOptions options, const RunFolder &folder, Job &job, Log &log) {
  if (folder.steps().empty()) {
    onFirstRank(job, [&] { checkOutputIsNoModel(options); });
    return options;
  }
  fs::path parent = askFirstRank(job, [&] { return findParent(options.model, folder).string(); });
  if (parent != options.model)
    log.note("model: the run goes on with {}, which it began with", parent.string());
  options.model = parent;
  return options;
}

void keepBase(const RunContext &context) {
  const RunOptions &options = context.options;
  if (!context.artifact.adapter() || options.init == Init::Random || options.checkpoint.never())
    return;
  onFirstRank(context.job, [&] {
    if (!isFile(options.model / "config.json"))
      throw RunError("the adapter's base, {}, was removed while it loaded; run the command again",
                     options.model.string());
    try {
      keepCheckpoint(options.model);
    } catch (const RunError &error) {
      // A finished run marks its last checkpoint before it goes on. An adapter that has
      // checkpoints is better off going on.
      if (isSameFolder(options.model, options.model / "../final"))
        return;
      if (!findCheckpoint(options.output))
        throw RunError("model: {}, so its own run could prune the adapter's base. Have its owner "
                       "create that file, or name a copy that `lfc export` has made",
                       error.what());
      context.log.note("warning: {}, so its own run may prune the adapter's base; have its owner "
                       "create that file",
                       error.what());
    }
  });
}

} // namespace lfc::runtime
