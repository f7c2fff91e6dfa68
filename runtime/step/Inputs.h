#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <span>
#include <string_view>
#include <vector>

namespace lfc::runtime {

/// The host's copy of an artifact's input block. Whoever supplies an input binds it by its name.
class Inputs {
public:
  explicit Inputs(const schema::Artifact &artifact);

  /// The input's first `count` elements, of i32 or f32; empty if the artifact has no such input.
  /// Throws InputError if it has another type, or fewer.
  template <typename Element>
  std::span<Element> bind(std::string_view name, uint64_t count, bool second = false) {
    const schema::Input *input = find(name, second);
    return input ? bind<Element>(*input, count) : std::span<Element>();
  }
  template <typename Element>
  std::span<Element> bind(const schema::Input &input, uint64_t count) {
    auto type = std::is_integral_v<Element> ? schema::ElementType::I32 : schema::ElementType::F32;
    return {reinterpret_cast<Element *>(claim(input, type, count)), count};
  }

  const schema::Input *find(std::string_view name, bool second = false) const;
  /// Throws InputError if nobody has bound some input, which is then newer than this runtime.
  void checkAllBound() const;

  std::span<const std::byte> bytes() const { return block; }

private:
  std::byte *claim(const schema::Input &input, schema::ElementType type, uint64_t count);

  const schema::Artifact &artifact;
  std::vector<std::byte> block;
  std::vector<const schema::Input *> unbound;
};

/// These set some of an input's elements, if the artifact has it.
template <typename Element>
void supply(std::span<Element> input, size_t first,
            std::span<const std::type_identity_t<Element>> values) {
  if (!input.empty())
    std::ranges::copy(values, input.begin() + first);
}
template <typename Element>
void supply(std::span<Element> input, size_t at, std::type_identity_t<Element> value) {
  if (!input.empty())
    input[at] = value;
}

} // namespace lfc::runtime
