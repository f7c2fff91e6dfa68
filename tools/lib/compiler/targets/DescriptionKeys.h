// The keys of a target description, which docs/porting.md explains.

#pragma once

#include "codegen/targets/Target.h"
#include "runtime/recipe/Value.h"

namespace lfc::targets {

using Settings = decltype(codegen::GpuDescription::settings);

/// Whether there are keys whose names start with `name` and a dot.
bool isSection(std::string_view name);

/// The value's items in their plainest spelling. Throws InputError for an unknown key or a value of
/// the wrong form.
std::vector<std::string> readKey(const std::string &key, recipe::Node node,
                                 const recipe::Origin &origin);

/// Throws InputError, which names `source`, if a key is missing or at odds with another.
codegen::GpuDescription describeGpu(const Settings &settings, const std::string &source);

} // namespace lfc::targets
