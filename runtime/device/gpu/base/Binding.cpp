#include "runtime/device/gpu/base/Binding.h"

#include "runtime/support/Error.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

namespace lfc::runtime::gpu {

Binding::Binding(const schema::Target &record) : target(record.name()->str()) {
  for (const schema::Setting *setting : *record.settings())
    for (const flatbuffers::String *value : *setting->values())
      settings[setting->key()->str()].push_back(value->str());
}

std::span<const std::string> Binding::list(std::string_view key) const {
  auto found = settings.find(key);
  return found == settings.end() ? std::span<const std::string>() : found->second;
}

bool Binding::lists(std::string_view key, std::string_view value) const {
  return std::ranges::count(list(key), value) > 0;
}

const std::string &Binding::text(std::string_view key) const {
  if (!has(key))
    throw InputError("the description of {} lacks {}; add it, and compile again", target, key);
  return list(key).front();
}

int Binding::number(std::string_view key) const {
  const std::string &digits = text(key);
  int value = 0;
  const char *end = digits.data() + digits.size();
  if (auto [stop, error] = std::from_chars(digits.data(), end, value);
      stop != end || error != std::errc())
    throw InputError("in the description of {}, {} is {}, but must be a whole number", target, key,
                     digits);
  return value;
}

std::vector<std::string> Binding::inSdk(std::span<const std::string> patterns) const {
  std::vector<std::string> roots, files;
  for (const std::string &variable : list("sdk.variables"))
    if (const char *root = std::getenv(variable.c_str()); root && *root)
      roots.emplace_back(root);
  std::ranges::copy(list("sdk.folders"), std::back_inserter(roots));
  auto add = [&](const std::string &file) {
    if (std::ranges::count(files, file) == 0)
      files.push_back(file);
  };
  for (const std::string &pattern : patterns)
    if (pattern.find("{sdk}") == std::string::npos)
      add(pattern);
    else
      for (const std::string &root : roots)
        add(substitute(pattern, "sdk", root));
  return files;
}

std::string Binding::adviceOnSdk() const {
  return fmt::format(
      "install {}{}", has("sdk.name") ? text("sdk.name") : "the vendor's SDK",
      has("sdk.variables") ? fmt::format(", or set {} to its folder", text("sdk.variables")) : "");
}

void Binding::setEnvironment(std::string_view section) const {
  for (const auto &[key, values] : settings)
    if (key.starts_with(section))
      setenv(key.c_str() + section.size(), values.front().c_str(), /*overwrite=*/0);
}

std::string substitute(std::string text, std::string_view name, std::string_view value) {
  std::string mark = fmt::format("{{{}}}", name);
  for (size_t at = 0; (at = text.find(mark, at)) != std::string::npos; at += value.size())
    text.replace(at, mark.size(), value);
  return text;
}

} // namespace lfc::runtime::gpu
