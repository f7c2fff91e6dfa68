// Replacements, their trials, and the tensor maps of their kernels.

#include "runtime/artifact/Checker.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

namespace lfc::runtime::verify {
namespace {

using namespace schema;

void verifyOperand(const ProgramChecker &check, const Operand &operand) {
  using enum Content;
  const View &view = *operand.view();
  const auto &shape = *view.shape(), &strides = *view.strides();
  check.require(view.type() <= ElementType::MAX && operand.content() <= MAX &&
                    operand.effect() <= Effect::MAX,
                "an operand of its trial has an unknown type, content or effect");
  check.require(shape.size() > 0 && shape.size() == strides.size() && *strides.rbegin() == 1,
                "an operand of its trial needs a stride for each dimension, and 1 for the last");
  uint64_t span = 1, elements = 1;
  for (uint32_t axis = 0; axis < shape.size(); ++axis) {
    check.require(shape[axis] > 0 && strides[axis] >= 0,
                  "an operand of its trial has a size of {} and a stride of {}", shape[axis],
                  strides[axis]);
    span = add(span, multiply(shape[axis] - 1, strides[axis]));
    elements = multiply(elements, shape[axis]);
  }
  uint64_t size = elementBytes(view.type());
  check.verifyRange("an operand of its trial", view.offset(), multiply(span, size), size);
  check.require(elements <= span, "an operand of its trial overlaps itself");

  Content content = operand.content();
  bool fits = true;
  if (content == Numbers)
    fits = view.type() != ElementType::I32 && std::isfinite(operand.high() - operand.low());
  else if (content != Bits && content != Flags && content != Workspace)
    fits = view.type() == ElementType::I32 && operand.bound() <= maxCount;
  if (content == Indices || content == Spans)
    fits &= operand.bound() > 0;
  if (content == Offsets)
    fits &= elements >= 2;
  if (content == Spans)
    fits &= shape.size() == 3 && shape[2] >= 2;
  if (content == Origin || content == CacheOrigin)
    fits &= *shape.rbegin() == 4;
  check.require(fits, "an operand of its trial cannot hold {}", EnumNameContent(content));
}

} // namespace

void verifyReplacement(const ProgramChecker &check, const Replacement &replacement) {
  using enum Operation;
  const auto &commands = *check.task->commands();
  check.require(replacement.commands() > 0 &&
                    replacement.commands() <= commands.size() - check.command,
                "its replacement is for {} commands, and its task has {} left",
                replacement.commands(), commands.size() - check.command);
  uint32_t end = check.command + replacement.commands();
  for (uint32_t position = check.command; position < end; ++position) {
    const Command &own = *commands[position];
    Operation kind = own.operation_type();
    check.require(kind == Launch || kind == Gemm || kind == GroupedGemm || kind == Attention ||
                      kind == AttentionGrad,
                  "its replacement covers command {}, which does not compute", position);
    check.require((position == check.command || !own.replacement()) &&
                      own.second() == commands[check.command]->second(),
                  "its replacement covers command {}, which has its own or another micro-batch",
                  position);
  }
  for (uint32_t position = 0; replacement.commands() > 1 && position < check.command; ++position)
    if (const schema::Repeat *repeat = commands[position]->operation_as_Repeat()) {
      uint64_t repeatEnd = uint64_t{position} + 1 + repeat->commands();
      check.require(repeatEnd <= check.command || repeatEnd >= end,
                    "its replacement goes past the end of a repeat");
    }
  if (replacement.extent() != -1)
    check.requireIndex("its replacement has extent", replacement.extent(),
                       check.artifact.extents()->size());

  check.require(replacement.choices()->size() > 0, "its replacement has no tile choice");
  for (const schema::Launches *choice : *replacement.choices()) {
    check.require(choice->launches()->size() > 0, "a tile choice of its replacement is empty");
    for (const schema::Launch *launch : *choice->launches())
      verifyLaunch(check, *launch);
  }
  if (const Trial *trial = replacement.trial())
    for (const Operand *operand : *trial->operands())
      verifyOperand(check, *operand);
}

void verifyReplacementKinds(const Checker &check) {
  std::map<uint32_t, std::tuple<uint32_t, uint32_t, bool>> kinds;
  for (const Program *program : *check.artifact.programs()) {
    std::set<uint32_t> seen;
    for (const Task *task : *program->tasks())
      for (const Command *command : *task->commands()) {
        const Replacement *own = command->replacement();
        if (!own)
          continue;
        std::tuple facts(own->family(), own->choices()->size(), own->preferred());
        check.require(kinds.try_emplace(own->kind(), facts).first->second == facts,
                      "the replacements of kind {} differ", own->kind());
        check.require(seen.insert(own->kind()).second == (own->trial() != nullptr),
                      "a program's first replacement of kind {}, and no other, needs a trial",
                      own->kind());
      }
  }
}

/// The limits are those of cuTensorMapEncodeTiled.
void verifyTensorMap(const Checker &check, const Kernel &kernel, const TensorMap &map) {
  auto require = [&](bool condition, std::string_view need) {
    check.require(condition, "a tensor map of kernel {} needs {}", kernel.name()->string_view(),
                  need);
  };
  const auto &sizes = *map.sizes(), &strides = *map.strides();
  const auto &box = *map.box();
  uint64_t element = map.element_bytes(), swizzle = map.swizzle();
  require(map.argument() < kernel.argument_bytes()->size(), "one of its arguments");
  require(element == 1 || element == 2 || element == 4, "elements of 1, 2 or 4 bytes");
  require(sizes.size() >= 1 && sizes.size() <= 5 && box.size() == sizes.size() &&
              strides.size() + 1 == sizes.size(),
          "1 to 5 sizes, as many for its box, and one stride fewer");
  uint64_t reach = element;
  for (uint32_t axis = 0; axis < sizes.size(); ++axis) {
    require(sizes[axis] > 0 && sizes[axis] <= uint64_t{1} << 32, "sizes from 1 to 2^32");
    require(box[axis] > 0 && box[axis] <= 256, "a box of 1 to 256 elements a side");
    uint64_t stride = axis == 0 ? element : strides[axis - 1];
    require(axis == 0 || (stride % 16 == 0 && stride < uint64_t{1} << 40),
            "strides that are multiples of 16 bytes, below 2^40");
    reach = add(reach, multiply(sizes[axis] - 1, stride));
  }
  require(swizzle == 0 || swizzle == 32 || swizzle == 64 || swizzle == 128,
          "a swizzle of 0, 32, 64 or 128 bytes");
  require(box[0] * element % 16 == 0 && (swizzle == 0 || box[0] * element <= swizzle),
          "a box whose rows are a multiple of 16 bytes, and no wider than its swizzle");
  require(reach <= kernel.argument_bytes()->Get(map.argument()), "to stay within its argument");
}

} // namespace lfc::runtime::verify
