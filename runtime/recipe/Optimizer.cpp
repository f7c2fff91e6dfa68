#include "runtime/recipe/Readers.h"

#include <algorithm>

namespace lfc::recipe {
namespace {

/// Each is written out, for each stack of matrices.
constexpr size_t maxSizes = 256;

/// They become literals in f32.
constexpr Range factors{[](double x) { return x >= 0 && x <= 1e30; }, "a number from 0 to 1e30"};

decltype(GroupRule::slice) readSlice(Value &value) {
  constexpr std::string_view needed = "heads, {split: out, parts: N}, {split: in, sizes: [...]} "
                                      "or {file: ..., function: ...}";
  if (value.is("none"))
    return {};
  if (value.kind() != Node::Kind::Map)
    return OfferedSlices{value.text(needed)};
  auto members = value.someMembers({"split", "parts", "sizes", "file", "function"});
  auto &split = members[0], &parts = members[1], &sizes = members[2];
  auto &file = members[3], &function = members[4];
  bool isPair = std::ranges::count_if(members, &std::optional<Value>::has_value) == 2;
  if (isPair && file && function)
    return WrittenSlices{file->path("an MLIR file"), function->text("a function's name"), ""};
  if (!isPair || !split || !(parts || sizes))
    value.refuse(needed);

  SplitSlices slices{
      split->oneOf({"out", "in"}) == "in", parts ? parts->integer(1, maxSize) : 0, {}};
  if (sizes)
    for (Value &size : sizes->items("a list of sizes, such as [32, 64]"))
      slices.sizes.push_back(size.integer(1, maxSize));
  if (slices.sizes.size() > maxSizes)
    sizes->object("may have at most 256 sizes; for a pattern that repeats, write a function");
  return slices;
}

GroupRule readRule(Value &value) {
  auto members = value.someMembers({"match", "name", "lr_scale", "weight_decay", "color", "slice"});
  auto &match = members[0], &name = members[1], &lrScale = members[2];
  auto &weightDecay = members[3], &color = members[4], &slice = members[5];
  if (!match)
    value.object("needs `match`, a glob such as \"*.q_proj.weight\"");
  GroupRule rule{.match = match->text("a glob such as \"*.q_proj.weight\"")};
  if (name)
    rule.name = name->oneOf({"adamw", "muon", "frozen"});
  if (rule.name == "frozen" && (lrScale || weightDecay || slice))
    value.object("what is frozen has no lr_scale, weight_decay or slice; remove them");
  if (lrScale)
    rule.lrScale = lrScale->number(factors);
  if (weightDecay)
    rule.weightDecay = weightDecay->number(factors);
  if (color)
    rule.color = color->text("a name");
  if (slice)
    rule.slice = readSlice(*slice);
  return rule;
}

} // namespace

void readGroups(Value &value, Recipe &recipe) {
  if (value.is("[]") || value.means("none"))
    return;
  for (Value &item : value.items("a list of rules, such as [{match: \"*.bias\", name: frozen}]"))
    recipe.optimization.rules.push_back(readRule(item));
}

void checkMuonKey(const Value &value, const Recipe &recipe) {
  const auto &[name, muon, rules, packsState] = recipe.optimization;
  if (muon != MuonSettings() && name != "muon" &&
      std::ranges::none_of(rules, [](const GroupRule &rule) { return rule.name == "muon"; }))
    value.object("nothing takes Muon, whose key it is; set optimizer.name=muon, or leave it out");
  if (muon.coefficients == "cubic5" && muon.steps != 5)
    value.object("that set is for 5 steps alone; set optimizer.ns_steps=5");
  if (muon.coefficients == "deepseekv4" && muon.steps < 10)
    value.object("that set needs 10 steps or more; set optimizer.ns_steps=10");
}

} // namespace lfc::recipe
