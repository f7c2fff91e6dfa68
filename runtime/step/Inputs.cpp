#include "runtime/step/Inputs.h"

#include "runtime/artifact/Objectives.h"
#include "runtime/support/Error.h"

namespace lfc::runtime {

Inputs::Inputs(const schema::Artifact &artifact)
    : artifact(artifact), block(artifact.input_block()->bytes()),
      unbound(artifact.inputs()->begin(), artifact.inputs()->end()) {}

const schema::Input *Inputs::find(std::string_view name, bool second) const {
  for (const schema::Input *input : *artifact.inputs())
    if (input->name()->string_view() == name && input->second() == second)
      return input;
  return nullptr;
}

std::byte *Inputs::claim(const schema::Input &input, schema::ElementType type, uint64_t count) {
  if (input.type() != type || elementsOf(input) < count)
    throw InputError(
        "the artifact's input {} has {} elements of {}, but needs {} of {}; compile it "
        "again",
        input.name()->string_view(), elementsOf(input), EnumNameElementType(input.type()), count,
        EnumNameElementType(type));
  std::erase(unbound, &input);
  return &block[input.offset() - artifact.input_block()->offset()];
}

void Inputs::checkAllBound() const {
  if (!unbound.empty())
    throw InputError("the artifact takes an input named {}, which this lfc cannot supply; use a "
                     "newer lfc, or compile the recipe with this one",
                     unbound.front()->name()->string_view());
}

} // namespace lfc::runtime
