#include "runtime/train/ReferenceModel.h"

#include "runtime/ranks/Agreement.h"
#include "runtime/support/Error.h"
#include "runtime/train/LoadModel.h"
#include "runtime/train/ScoringPass.h"
#include "runtime/train/Settings.h"
#include "runtime/weights/AdapterFolder.h"

namespace fs = std::filesystem;

namespace lfc::runtime {

bool ReferenceModel::isUsed() const { return findOutput(artifact, "margins") != nullptr; }

Settings ReferenceModel::loadFolder(Stepper *target) const {
  fs::path folder = starting.locateModel(*options.reference);
  if (artifact.adapter() && holdsOnFirstRank(job, [&] { return isAdapterFolder(folder); })) {
    Settings found;
    if (target)
      found[baseKey] = starting.loadOwnModel(target);
    found[referenceKey] = loadAdapter(artifact, referenceKey, folder, target, job);
    return found;
  }
  if (!hasModelWeights(folder, job))
    throw Shared<InputError>(
        "dpo.reference: {} has no model.safetensors, whole or in shards; name a "
        "model's folder, or `start`",
        folder.string());
  onFirstRank(job, [&] { checkModelConfig(folder, options.modelOverrides, *artifact.model()); });
  return {{referenceKey, loadModel(artifact, folder, target, job)}};
}

std::array<Batch, 2> ReferenceModel::batchesAhead(const RunState &state, const Plan &plan) const {
  const Position &now = state.position;
  uint64_t sequences = (plan.steps - now.step) * artifact.global_batch_size();
  return {Batch{&data.training, now.sequence, std::min(sequences, plan.endSequence - now.sequence)},
          validationBatch()};
}

void ReferenceModel::score(const RunState &state, const Plan &plan, Stepper *target) const {
  if (!target || !isUsed())
    return;
  target->refresh();
  runScoringPass(*this, state, batchesAhead(state, plan), *target, output);
}

void ReferenceModel::scoreWithFolder(RunState &state, const Plan &plan, Stepper *target) const {
  starting.checkBase(referenceKey, starting.locateModel(*options.reference));
  state.fixed.merge(loadFolder(target));
  score(state, plan, target);
}

void ReferenceModel::scoreWithStart(RunState &state, const Plan &plan, Stepper *target) const {
  state.fixed[referenceKey] = "start";
  score(state, plan, target);
}

void ReferenceModel::resume(const RunState &state, const Plan &plan, const Checkpoint &checkpoint,
                            Stepper &target) const {
  target.reference.load(checkpoint.path(), artifact, job);
  if (std::ranges::all_of(batchesAhead(state, plan),
                          [&](const Batch &batch) { return target.reference.covers(batch); }))
    return;
  Settings found = options.reference ? loadFolder(&target) : starting.load(&target);
  if (auto differences = compareSettings(checkpoint.state().fixed, found); !differences.empty())
    throw Shared<InputError>(
        "some pairs are yet to be scored, but the reference model has changed:{}\n"
        "Put the first one back.",
        describe(differences));
  score(state, plan, &target);
}

Settings ReferenceModel::origin() const {
  if (!isUsed() || (options.reference && !starting.isThere(*options.reference)))
    return {};
  return options.reference ? loadFolder(nullptr) : Settings{{referenceKey, "start"}};
}

} // namespace lfc::runtime
