#include "passes/optimizer/ShardUpdate.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

Step::Step(Tensor norm, Tensor loss)
    : dithers(norm.getBuilder().input("update_number", {}, norm.getBuilder().getI32Type())) {
  GraphBuilder &b = norm.getBuilder();
  Tensor ratio = b.scalarInput("clip_grad_norm") / (norm + 1e-6), one = norm.filled(1);
  isFinite = isStepFinite(norm, loss);
  clipScale = select(less(ratio, one), ratio, one);
  learningRate = b.scalarInput("learning_rate");
  decay = learningRate * b.scalarInput("weight_decay");
}

ShardUpdate::ShardUpdate(const Storage &storage, GroupOp group, const Step &step)
    : storage(storage), group(group), step(step), b(step.isFinite.getBuilder()) {
  if (group.getPacked())
    oldWords = readShard(storage.wordsOf(group));
}

Tensor ShardUpdate::readShard(StateOp state) const {
  return b.read(state, 0, state.getType().getShape());
}

Tensor ShardUpdate::masters() {
  if (oldMasters)
    return oldMasters;
  Tensor stored = readShard(storage.state(group.getMastersAttr()));
  return oldMasters = storage.splitsMasters(group) ? joinMasters({stored, oldWords}) : stored;
}

Tensor ShardUpdate::clippedGradients() const {
  return readShard(storage.state(GroupOp(group).getGradientsAttr())).widened() * step.clipScale;
}

Tensor ShardUpdate::state(StringRef name) {
  return oldStates[name] = oldWords ? decodeField(*packedFieldFor(name), oldWords)
                                    : readShard(storage.optimizerState(group, name));
}

void ShardUpdate::setState(StringRef name, Tensor next) {
  next = select(step.isFinite, next, oldStates.at(name));
  if (!oldWords)
    return b.write(storage.optimizerState(group, name), 0, next);
  const PackedField &field = *packedFieldFor(name);
  Tensor words = encodeField(field, next, step.dithers.ofMoments(field, masters()));
  newWords = newWords ? newWords + words : words;
}

void ShardUpdate::descend(Tensor change) {
  Tensor old = masters();
  TrainingAttr training = group.getTrainingAttr();
  if (FloatAttr own = training ? training.getWeightDecay() : nullptr)
    change = change + old * step.learningRate * own.getValueAsDouble();
  else if (group.getDecayed())
    change = change + old * step.decay;
  if (training && training.getLrScale())
    change = change * training.getLrScale().getValueAsDouble();
  Tensor weights = select(step.isFinite, old - change, old);
  if (storage.splitsMasters(group)) {
    SplitMasters split = splitMasters(weights, step.dithers.ofMasters);
    weights = split.weights;
    newWords = newWords + split.words;
  }
  if (newWords)
    b.write(storage.wordsOf(group), 0, newWords);
  b.write(storage.state(group.getMastersAttr()), 0, weights);
  storage.writeCopies(group, weights);
}

} // namespace lfc::passes
