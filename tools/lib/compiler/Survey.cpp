#include "tools/lib/compiler/Survey.h"

#include "passes/partition/Fit.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc {
namespace {

double elementsOf(Value value) { return static_cast<double>(typeOf(value).getNumElements()); }

void addParameters(ModuleOp model, ModelSurvey &survey) {
  double all = 0, trained = 0;
  for (auto parameter : model.getOps<ParameterOp>()) {
    auto axes = parameter.getAxes().getAsValueRange<StringAttr>();
    auto count = static_cast<double>(parameter.getType().getNumElements());
    (llvm::is_contained(axes, "experts")      ? survey.expertParameters
     : llvm::is_contained(axes, "vocabulary") ? survey.outerParameters
                                              : survey.layerParameters) += count;
    all += count;
    trained += optimizerOf(parameter) != Optimizer::Frozen ? count : 0;
  }
  survey.trainedShare = trained / all;
}

void addWork(Operation *op, ModelSurvey &survey) {
  TypeSwitch<Operation *>(op)
      .Case([&](MatmulOp product) {
        bool widens = elementsOf(product) > elementsOf(product.getLhs());
        (widens ? survey.wideningFlops : survey.narrowingFlops) +=
            2 * elementsOf(product.getLhs()) * columnsOf(shapeOf(product));
        // Projections of one input are merged, and together they widen it.
        if (widens || !product.getLhs().hasOneUse())
          survey.widened += elementsOf(product);
      })
      .Case([&](AttentionOp attention) {
        auto keys = static_cast<double>(
            longestSequence(attention.getSettings(), shapeOf(attention.getKey())[1]));
        auto window = static_cast<double>(attention.getSettings().getWindow());
        survey.attentionFlops +=
            2 * (window > 0 ? std::min(window, keys / 2) : keys / 2) *
            (elementsOf(attention.getQuery()) + elementsOf(attention.getOutput()));
        survey.attended += elementsOf(attention.getOutput());
        survey.keysAndValues += elementsOf(attention.getKey()) + elementsOf(attention.getValue());
      })
      .Case([&](ScanOp scan) {
        auto reach = static_cast<double>(scan.getChunk() + 2 * shapeOf(scan.getKey()).back());
        survey.attentionFlops += 2 * reach * elementsOf(scan.getOutput());
        survey.attended += elementsOf(scan.getOutput());
      })
      .Case([&](ExpertsOp experts) {
        ArrayRef<int64_t> down = shapeOf(experts.getDown());
        double rows = elementsOf(experts.getIds());
        int64_t widening = shapeOf(experts.getGateUp())[1];
        survey.expertFlops += 2 * (widening + 1) * rows * down[1] * down[2];
        survey.routed += rows * down[1];
        survey.expertInner += widening * rows * down[2];
      })
      .Case([&](LossHeadOp head) {
        survey.vocabulary = static_cast<double>(shapeOf(head.getWeight())[0]);
        survey.headFlops += 2 * elementsOf(head.getHidden()) * survey.vocabulary;
      })
      .Case([&](EmbeddingOp lookUp) {
        survey.hidden = std::max<double>(survey.hidden, columnsOf(shapeOf(lookUp)));
      });
}

} // namespace

ModelSurvey surveyModel(ModuleOp model) {
  passes::ModelSizes sizes(model);
  ModelSurvey survey{.layers = sizes.layers,
                     .experts = sizes.experts,
                     .kvHeads = sizes.heads.empty() ? 1 : sizes.heads.begin()->second,
                     .tokens = static_cast<double>(sizes.tokens)};
  addParameters(model, survey);
  // The first graph is the one that trains.
  (*model.getOps<func::FuncOp>().begin()).walk([&](Operation *op) { addWork(op, survey); });
  survey.findClash = [sizes](const Parallelism &parallel, int64_t microBatchSize) {
    passes::ModelSizes batch = sizes;
    batch.tokens *= microBatchSize * parallel.dp;
    return passes::findClash(parallel, batch);
  };
  return survey;
}

} // namespace lfc
