#include "dialects/graph/Model.h"
#include "dialects/graph/Slicing.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/InterleavedRange.h"

#include <fnmatch.h>

#include <map>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_APPLYOPTIMIZERRULES
#include "passes/Passes.h.inc"

namespace {

/// What the graph does with a parameter.
struct Role {
  /// Whether it only maps activations to activations: no table, output head or router does.
  bool isHiddenMatrix = true;
  bool inputMajor = false;
  /// Whether the loss has a gradient for it. As in PyTorch, any other is not even decayed.
  bool hasGradient = false;
};

DenseSet<Operation *> opsWithGradients(ModuleOp model) {
  SmallVector<Operation *> open;
  model.walk([&](MinimizeOp loss) { open.push_back(loss); });
  DenseSet<Operation *> reached;
  while (!open.empty())
    for (Value operand : open.pop_back_val()->getOperands())
      if (Operation *op = operand.getDefiningOp();
          op && isa<FloatType>(elementOf(operand)) &&
          (isa<WeightOp>(op) || !op->hasTrait<traits::NoGradient>()) && reached.insert(op).second)
        open.push_back(op);
  return reached;
}

DenseMap<StringAttr, Role> rolesIn(ModuleOp model) {
  DenseMap<StringAttr, Role> roles;
  const DenseSet<Operation *> reached = opsWithGradients(model);
  model.walk([&](WeightOp weight) {
    Role &role = roles[weight.getParameterAttr().getAttr()];
    role.hasGradient |= reached.contains(weight);
    for (Operation *user : weight->getUsers()) {
      auto linear = dyn_cast<MatmulOp>(user);
      bool multiplies = linear && linear.getRhs() == weight.getResult();
      if (auto experts = dyn_cast<ExpertsOp>(user))
        role.isHiddenMatrix &= experts.getBias() != weight.getResult();
      // Nothing but an adapter is reshaped.
      role.isHiddenMatrix &= isa<ExpertsOp, SparseAttentionOp, ReshapeOp, BatchMatmulOp>(user) ||
                             (multiplies && !linear.getExact());
      role.inputMajor |= multiplies && !linear.getTransposeRhs();
    }
  });
  return roles;
}

class Matcher {
public:
  Matcher(ModuleOp model, const std::vector<GroupRule> &rules, bool usesMuon)
      : model(model), rules(rules), usesMuon(usesMuon), b(model.getContext()),
        roles(rolesIn(model)), wins(rules.size()) {
    model.walk([&](MinimizeOp) { hasLoss = true; });
    for (auto offer : llvm::make_early_inc_range(model.getOps<SliceFunctionOp>())) {
      offer->remove();
      offers[{offer.getMatrices()[0], offer.getTitleAttr()}] = offer;
    }
  }

  void apply() {
    auto parameters = llvm::filter_to_vector(
        model.getOps<ParameterOp>(), [](ParameterOp each) { return ownerOf(each).empty(); });
    for (ParameterOp parameter : parameters)
      if (!parameter.getTrainingAttr()) // else LoRA has settled it
        applyTo(parameter);
    for (const GroupRule &rule : rules)
      if (!wins[&rule - rules.data()])
        refuseIdle(rule, parameters);
    if (llvm::all_of(parameters, [](ParameterOp parameter) {
          return optimizerOf(parameter) == Optimizer::Frozen || parameter.getBalancingRate();
        }))
      throw std::invalid_argument("optimizer.groups freezes every parameter, which leaves nothing "
                                  "to train; put a rule for those to train before the others");
    for (auto &[function, matrices] : users)
      function.setMatricesAttr(b.getArrayAttr(matrices));
  }

private:
  template <typename... Values>
  [[noreturn]] void refuse(const GroupRule &rule, const char *format, Values &&...values) const {
    throw std::invalid_argument(llvm::formatv("optimizer.groups[{0}], the rule for \"{1}\", ",
                                              &rule - rules.data(), rule.match)
                                    .str() +
                                llvm::formatv(format, std::forward<Values>(values)...).str());
  }

  static bool matches(const GroupRule &rule, StringAttr name) {
    return fnmatch(rule.match.c_str(), name.data(), 0) == 0;
  }

  const GroupRule *ruleFor(StringAttr name) const {
    auto found = llvm::find_if(rules, [&](const GroupRule &rule) { return matches(rule, name); });
    return found == rules.end() ? nullptr : &*found;
  }

  [[noreturn]] void refuseIdle(const GroupRule &rule, ArrayRef<ParameterOp> parameters) const {
    for (ParameterOp parameter : parameters)
      for (SegmentAttr tensor : firstSegmentOf(parameter).getNamedTensors()) {
        StringAttr name = tensor.getName();
        if (matches(rule, name) && (storageKindOf(parameter) != StorageKind::Masters ||
                                    optimizerOf(parameter) == Optimizer::Local))
          refuse(rule,
                 "has no effect: under `lora` no optimizer trains {0}; match the adapters, as in "
                 "*.lora_B.weight",
                 name.getValue());
        if (matches(rule, name))
          refuse(rule,
                 "has no effect: {0} and all else that it matches go by earlier rules, such "
                 "as \"{1}\"; move it up, or remove it",
                 name.getValue(), ruleFor(name)->match);
        for (Attribute alias :
             tensor.getAliases() ? tensor.getAliases() : Builder(b).getArrayAttr({}))
          if (matches(rule, cast<StringAttr>(alias)))
            refuse(rule, "matches no parameter: {0} is tied to {1}, so match that",
                   cast<StringAttr>(alias).getValue(), name.getValue());
      }
    refuse(rule, "matches no parameter. A glob must match a checkpoint's whole name, such as {0}",
           firstSegmentOf(parameters[parameters.size() / 2])
               .getNamedTensors()[0]
               .getName()
               .getValue());
  }

  TrainingAttr trainingFor(ParameterOp parameter, StringRef name, const GroupRule *rule) {
    if (hasLoss && !roles.lookup(parameter.getSymNameAttr()).hasGradient &&
        !parameter.getBalancingRate())
      return TrainingAttr::get(b.getContext(), Optimizer::Frozen, nullptr, nullptr, nullptr,
                               StorageKind::Masters);
    bool isMatrix = firstSegmentOf(parameter).getMatrices() || parameter.getType().getRank() == 2;
    Optimizer optimizer =
        usesMuon && isMatrix && roles.lookup(parameter.getSymNameAttr()).isHiddenMatrix
            ? Optimizer::Muon
            : Optimizer::AdamW;
    static const GroupRule none;
    const GroupRule &own = rule ? *rule : none;
    if (!own.name.empty())
      optimizer = *symbolizeOptimizer(own.name);
    bool slices = !std::holds_alternative<std::monostate>(own.slice);
    if (!isMatrix && (slices || optimizer == Optimizer::Muon))
      refuse(own,
             "asks for Muon on {0}, which is no matrix, and Muon takes matrices alone; narrow "
             "the glob, or put a rule for the vectors first",
             name);
    if (slices && optimizer != Optimizer::Muon)
      refuse(own,
             "slices {0}, which takes AdamW, and only Muon has slices; narrow the glob, or "
             "add `name: muon` to the rule",
             name);
    // No optimizer trains a correction bias, so all that a rule can do is freeze it.
    if (parameter.getBalancingRate() && optimizer != Optimizer::Frozen)
      return nullptr;
    if (optimizer == Optimizer::AdamW && own.lrScale == 1 && !own.weightDecay && own.color.empty())
      return nullptr;
    return TrainingAttr::get(
        b.getContext(), optimizer, own.lrScale != 1 ? b.getF32FloatAttr(own.lrScale) : nullptr,
        own.weightDecay ? b.getF32FloatAttr(*own.weightDecay) : nullptr,
        own.color.empty() ? nullptr : b.getStringAttr(own.color), StorageKind::Masters);
  }

  void applyTo(ParameterOp parameter) {
    auto tensors = firstSegmentOf(parameter).getNamedTensors();
    size_t perExpert = tensors.size() > 1 ? tensors.size() / parameter.getType().getDimSize(0) : 1;
    SmallVector<std::pair<TrainingAttr, SliceFunctionOp>> chosen;
    for (auto [number, tensor] : llvm::enumerate(tensors)) {
      const GroupRule *rule = ruleFor(tensor.getName());
      if (rule)
        wins[rule - rules.data()] = true;
      auto &[training, function] = chosen.emplace_back();
      training = trainingFor(parameter, tensor.getName(), rule);
      if (training && training.getOptimizer() == Optimizer::Muon) {
        function = functionFor(tensor, roles.lookup(parameter.getSymNameAttr()).inputMajor, rule);
        users[function].push_back(tensor.getName());
      }
      size_t like = training != chosen[0].first ? 0 : number % perExpert;
      if (chosen[like] != chosen.back())
        refuse(rule ? *rule : *ruleFor(tensors[like].getName()),
               "would treat {0} and {1} differently, but a layer's experts are trained as one "
               "tensor, their gate and up matrices together; make the glob match all or none",
               tensors[like].getName().getValue(), tensor.getName().getValue());
    }
    parameter.setTrainingAttr(chosen[0].first);
    if (parameter.getTrainingAttr())
      stopBalancing(parameter);
  }

  /// Equal functions are one op, so that their matrices can be stacked.
  SliceFunctionOp functionFor(SegmentAttr matrix, bool inputMajor, const GroupRule *rule) {
    bool isOffered = rule && std::holds_alternative<OfferedSlices>(rule->slice);
    SliceFunctionOp &known =
        made[{rule, isOffered ? Attribute(matrix.getName()) : matrix.getShape(), inputMajor}];
    if (known)
      return known;
    OwningOpRef<SliceFunctionOp> function = make(matrix, inputMajor, rule);
    function->setMatricesAttr(b.getArrayAttr({}));
    eraseUnused(function->getBody().front());
    for (auto step : function->getOps<OrthogonalizeOp>())
      step.setInputMajor(inputMajor);
    std::string text;
    llvm::raw_string_ostream stream(text);
    function->getOperation()->print(stream, OpPrintingFlags().printGenericOpForm());
    SliceFunctionOp &equal = byText[text];
    if (!equal)
      model.push_back(equal = function.release());
    return known = equal;
  }

  OwningOpRef<SliceFunctionOp> make(SegmentAttr matrix, bool inputMajor, const GroupRule *rule) {
    ArrayRef<int64_t> shape = matrix.getShape();
    StringRef name = matrix.getName();
    if (!rule || std::holds_alternative<std::monostate>(rule->slice))
      return trace(b.getContext(), "whole", shape, slicesOf(0, shape[0]));
    if (const auto *written = std::get_if<WrittenSlices>(&rule->slice))
      return read(*written, matrix, *rule);
    if (const auto *offered = std::get_if<OfferedSlices>(&rule->slice)) {
      auto offer = offers.find({matrix.getName(), b.getStringAttr(offered->title)});
      if (offer == offers.end())
        refuse(*rule,
               "slices {0} by `{1}`, which this model does not define for it. `heads` is "
               "for the projections to queries, keys and values; for any other matrix, "
               "write {{split: out or in, parts: N}",
               name, offered->title);
      return offer->second->clone();
    }

    const auto &split = std::get<SplitSlices>(rule->slice);
    int64_t dimension = split.alongInputs != inputMajor ? 1 : 0, size = shape[dimension];
    const char *side = split.alongInputs ? "in" : "out";
    if (split.sizes.empty() && size % split.parts != 0)
      refuse(*rule,
             "cuts {0} into {1} parts, which do not divide its {2} {3}puts; change `parts`, "
             "or give `sizes`",
             name, split.parts, size, side);
    if (!split.sizes.empty() && llvm::sum_of(split.sizes) != size)
      refuse(*rule,
             "cuts {0} into sizes that add up to {1}, but it has {2} {3}puts; change "
             "`sizes`, or narrow the glob",
             name, llvm::sum_of(split.sizes), size, side);
    return trace(b.getContext(), std::string("split ") + side, shape,
                 split.sizes.empty() ? slicesOf(dimension, size / split.parts)
                                     : slicesOf(dimension, split.sizes));
  }

  OwningOpRef<SliceFunctionOp> read(const WrittenSlices &written, SegmentAttr matrix,
                                    const GroupRule &rule) {
    std::string fault;
    ScopedDiagnosticHandler handler(b.getContext(), [&](Diagnostic &diagnostic) {
      auto place = dyn_cast<FileLineColLoc>(diagnostic.getLocation());
      if (fault.empty())
        fault = (place ? "line " + std::to_string(place.getLine()) + ": " : "") + diagnostic.str();
    });
    auto require = [&](bool holds, const Twine &objection) {
      if (!holds)
        refuse(rule, "cannot slice {0} with @{1} of {2}: {3}", matrix.getName().getValue(),
               written.function, written.file, objection.str());
    };
    OwningOpRef<ModuleOp> file =
        parseSourceString<ModuleOp>(written.source, ParserConfig(b.getContext()), written.file);
    require(static_cast<bool>(file), fault);
    auto source = file->lookupSymbol<func::FuncOp>(written.function);
    require(source && source.getBody().hasOneBlock(),
            "the file has no func.func of that name with a body of one block");

    Type type = RankedTensorType::get(matrix.getShape(), b.getF32Type());
    auto print = [](TypeRange types) { return "(" + llvm::interleaved(types).str() + ")"; };
    require(llvm::equal(source.getArgumentTypes(), ArrayRef(type)),
            "it takes " + print(source.getArgumentTypes()) + ", but must take " + print(type) +
                "; write a function and a rule for each shape");
    require(llvm::equal(source.getResultTypes(), ArrayRef(type)),
            "it changes the shape, from " + print(type) + " to " + print(source.getResultTypes()) +
                "; put the slices back together as they were");

    auto builder = OpBuilder::atBlockEnd(file->getBody());
    auto function = SliceFunctionOp::create(builder, source.getLoc(), written.function,
                                            b.getArrayAttr({}), nullptr);
    function.getBody().takeBody(source.getBody());
    Operation *end = function.getBody().front().getTerminator();
    builder.setInsertionPoint(end);
    YieldOp::create(builder, end->getLoc(), end->getOperands());
    end->erase();
    bool isSound = succeeded(verify(function));
    require(isSound, fault);
    return function.clone();
  }

  ModuleOp model;
  const std::vector<GroupRule> &rules;
  bool usesMuon, hasLoss = false;
  Builder b;
  DenseMap<StringAttr, Role> roles;
  std::vector<bool> wins;
  DenseMap<std::pair<Attribute, Attribute>, OwningOpRef<SliceFunctionOp>>
      offers; // by name and title
  DenseMap<std::tuple<const GroupRule *, Attribute, int>, SliceFunctionOp> made;
  std::map<std::string, SliceFunctionOp> byText;
  llvm::MapVector<SliceFunctionOp, SmallVector<Attribute>> users;
};

struct ApplyOptimizerRules : impl::ApplyOptimizerRulesBase<ApplyOptimizerRules> {
  using Base::Base;
  explicit ApplyOptimizerRules(const Optimization &optimization) : rules(optimization.rules) {
    optimizer = optimization.name;
  }

  void runOnOperation() override try {
    Matcher(getOperation(), rules, optimizer == "muon").apply();
  } catch (const std::invalid_argument &error) {
    refuseRecipe(&getContext()) << Twine(error.what());
    signalPassFailure();
  }

  std::vector<GroupRule> rules;
};

} // namespace

std::unique_ptr<Pass> createApplyOptimizerRules(const Optimization &optimization) {
  return std::make_unique<ApplyOptimizerRules>(optimization);
}

} // namespace lfc::passes
