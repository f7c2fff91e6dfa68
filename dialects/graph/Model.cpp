#include "dialects/graph/Model.h"

#include "mlir/IR/Builders.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace lfc::graph {
namespace {

template <typename T>
concept OptionalField = std::same_as<T, std::optional<typename T::value_type>>;
template <typename T>
concept VectorField = std::same_as<T, std::vector<typename T::value_type>>;

/// Null for an empty optional. It takes a copy, as `fields` is not const.
template <typename T>
Attribute encodeField(Builder b, T value) { // NOLINT(performance-unnecessary-value-param)
  if constexpr (std::same_as<T, int64_t>) {
    return b.getI64IntegerAttr(value);
  } else if constexpr (std::same_as<T, std::string>) {
    return b.getStringAttr(value);
  } else if constexpr (OptionalField<T>) {
    return value ? encodeField(b, *value) : nullptr;
  } else if constexpr (VectorField<T>) {
    return b.getArrayAttr(
        llvm::map_to_vector(value, [&](const auto &each) { return encodeField(b, each); }));
  } else {
    llvm::StringMap<Attribute> defaults;
    T().fields([&](StringRef name, auto &field) { defaults[name] = encodeField(b, field); });
    NamedAttrList entries;
    value.fields([&](StringRef name, auto &field) {
      if (Attribute entry = encodeField(b, field); entry != defaults[name])
        entries.append(name, entry);
    });
    return entries.getDictionary(b.getContext());
  }
}

/// Says in `fault` what is wrong, if anything is.
template <typename T>
void decodeField(Attribute attribute, T &value, const Twine &path, std::string &fault) {
  auto require = [&](bool holds, StringRef needed) {
    if (!holds && fault.empty())
      llvm::raw_string_ostream(fault) << path << " = " << attribute << ", which must be " << needed;
    return holds;
  };
  if constexpr (std::same_as<T, int64_t>) {
    auto number = dyn_cast<IntegerAttr>(attribute);
    if (require(number && number.getType().isSignlessInteger(64), "an i64"))
      value = number.getInt();
  } else if constexpr (std::same_as<T, std::string>) {
    if (auto text = dyn_cast<StringAttr>(attribute); require(!!text, "a string"))
      value = text.str();
  } else if constexpr (OptionalField<T>) {
    decodeField(attribute, value.emplace(), path, fault);
  } else if constexpr (VectorField<T>) {
    value.clear();
    if (auto list = dyn_cast<ArrayAttr>(attribute); require(!!list, "a list"))
      for (auto [index, each] : llvm::enumerate(list))
        decodeField(each, value.emplace_back(), path + "[" + Twine(index) + "]", fault);
  } else if (auto entries = dyn_cast<DictionaryAttr>(attribute);
             require(!!entries, "a dictionary")) {
    NamedAttrList unread(entries);
    SmallVector<StringRef> names;
    value.fields([&](StringRef name, auto &field) {
      names.push_back(name);
      if (Attribute entry = unread.erase(name))
        decodeField(entry, field, path + "." + name, fault);
    });
    require(unread.empty(), "a dictionary with no keys but " + llvm::join(names, ", "));
  }
}

} // namespace

ModelFacts modelFactsOf(ModuleOp module) {
  ModelFacts facts;
  if (std::string fault; Attribute attribute = module->getDiscardableAttr(modelKey))
    decodeField(attribute, facts, modelKey, fault);
  return facts;
}

void setModelFacts(ModuleOp module, const ModelFacts &facts) {
  module->setDiscardableAttr(modelKey, encodeField(Builder(module), facts));
}

LogicalResult verifyModelFacts(Operation *op, Attribute facts) {
  if (!isa<ModuleOp>(op))
    return op->emitOpError() << "has " << modelKey << ", which belongs on the module";
  ModelFacts decoded;
  std::string fault;
  decodeField(facts, decoded, modelKey, fault);
  if (!fault.empty())
    return op->emitOpError() << "has " << fault;
  if (!llvm::is_contained(stackings, decoded.stacking))
    return op->emitOpError() << "has the stacking " << decoded.stacking
                             << ", but needs output_major, input_major or interleaved";
  if (decoded.vocabulary < 1)
    return op->emitOpError() << "needs a vocabulary above 0 in its " << modelKey;
  return success();
}

bool generates(Operation *op) {
  auto task = isa<func::FuncOp>(op) ? cast<func::FuncOp>(op) : op->getParentOfType<func::FuncOp>();
  auto batch = task ? task->getAttrOfType<BatchAttr>(batchKey) : nullptr;
  return batch && batch.getGenerates();
}

TrainingAttr frozenFor(MLIRContext *context, StringRef owner) {
  return TrainingAttr::get(context, Optimizer::Frozen, nullptr, nullptr,
                           StringAttr::get(context, owner), StorageKind::Base);
}

void stopBalancing(ParameterOp parameter) {
  if (!parameter.getBalancingRate())
    return;
  parameter.removeBalancingRateAttr();
  for (auto task : parameter->getParentOfType<ModuleOp>().getOps<func::FuncOp>())
    for (auto counts : llvm::make_early_inc_range(task.getOps<AccumulateOp>()))
      if (counts.getParameter() == parameter.getSymName())
        counts.erase();
}

} // namespace lfc::graph
