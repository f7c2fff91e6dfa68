#include "runtime/support/Json.h"

#include "runtime/support/Error.h"
#include "runtime/support/File.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

namespace lfc {
namespace {

/// Bounds the recursion of everything that walks a value.
constexpr int maxDepth = 64;
constexpr uint64_t maxFileBytes = 100 << 20;
constexpr const char *floatTag = "__float__";

struct NonFinite {
  std::string_view word;
  double value;
};

constexpr std::array<NonFinite, 3> nonFinites{{
    {"Infinity", std::numeric_limits<double>::infinity()},
    {"-Infinity", -std::numeric_limits<double>::infinity()},
    {"NaN", std::numeric_limits<double>::quiet_NaN()},
}};

/// The length of the string literal at the front of `text`.
size_t literalLength(std::string_view text) {
  size_t end = 1;
  while (end < text.size() && text[end] != '"')
    end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

/// Rewrites Python's bare words as tagged objects, which a strict parser accepts.
std::string tagBareWords(std::string_view text, const std::string &name) {
  std::string strict;
  strict.reserve(text.size());
  int depth = 0;
  while (!text.empty()) {
    const auto *bare = std::ranges::find_if(
        nonFinites, [&](const NonFinite &number) { return text.starts_with(number.word); });
    if (bare != nonFinites.end()) {
      strict += fmt::format(R"({{"{}":"{}"}})", floatTag, bare->word);
      text.remove_prefix(bare->word.size());
      continue;
    }
    char next = text.front();
    depth += (next == '[' || next == '{') - (next == ']' || next == '}');
    if (depth > maxDepth)
      throw InputError("{} nests more than {} levels deep", name, maxDepth);
    size_t length = next == '"' ? literalLength(text) : 1;
    strict += text.substr(0, length);
    text.remove_prefix(length);
  }
  return strict;
}

void untagNumbers(json &value) {
  if (value.is_object() && value.size() == 1 && value.contains(floatTag)) {
    for (const NonFinite &number : nonFinites) {
      if (value[floatTag] == number.word) {
        value = number.value;
        return;
      }
    }
  }
  if (value.is_structured())
    for (json &member : value)
      untagNumbers(member);
}

void tagNumbers(json &value) {
  if (value.is_structured()) {
    for (json &member : value)
      tagNumbers(member);
  } else if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    double number = value;
    value = {{floatTag, std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity"}};
  }
}

/// The library would silently take the last. Its callback could tell, but takes quadratic time.
class DuplicateFinder final : public json::json_sax_t {
public:
  bool start_object(size_t) override { return objects.emplace_back(), true; }
  bool end_object() override { return objects.pop_back(), true; }
  bool key(std::string &name) override { return objects.back().insert(last = name).second; }

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(int64_t) override { return true; }
  bool number_unsigned(uint64_t) override { return true; }
  bool number_float(double, const std::string &) override { return true; }
  bool string(std::string &) override { return true; }
  bool binary(json::binary_t &) override { return true; }
  bool start_array(size_t) override { return true; }
  bool end_array() override { return true; }
  bool parse_error(size_t, const std::string &, const json::exception &) override { return false; }

  std::string last;

private:
  std::vector<std::set<std::string>> objects;
};

/// Takes each byte of its strings for a character of Latin-1, which makes any of them valid text.
nlohmann::json fromLatin1(const nlohmann::json &value) {
  if (value.is_string()) {
    std::string text;
    for (unsigned char byte : value.get_ref<const std::string &>())
      text += byte < 0x80 ? std::string{char(byte)}
                          : std::string{char(0xC0 | byte >> 6), char(byte & 0xBF)};
    return text;
  }
  if (!value.is_structured())
    return value;
  nlohmann::json result(value.type());
  for (const auto &item : value.items())
    (value.is_array() ? result.emplace_back() : result[fromLatin1(item.key()).get<std::string>()]) =
        fromLatin1(item.value());
  return result;
}

} // namespace

json parseJson(std::string_view text, const std::string &name) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    throw InputError("{} is UTF-16, which transformers cannot read either; save it as UTF-8", name);
  try {
    std::string strict = tagBareWords(text, name);
    json value = json::parse(strict);
    if (DuplicateFinder finder; !json::sax_parse(strict, &finder))
      throw InputError("{} has the key {} twice in one object; keep one of the two", name,
                       dumpJson(finder.last.substr(0, 300)));
    untagNumbers(value);
    return value;
  } catch (const json::exception &error) {
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find(' ') + 1); // the library's "[json.exception...]"
    throw InputError("{} is not valid JSON: {}", name, reason.substr(0, 300));
  }
}

json readJsonObject(const fs::path &path) {
  if (uint64_t bytes = InputFile(path).size(); bytes > maxFileBytes)
    throw InputError("{} has {} bytes, but a JSON file may have at most {}", path.string(), bytes,
                     maxFileBytes);
  json value = parseJson(readFile(path), path.string());
  if (!value.is_object())
    throw InputError("{} holds a JSON {}, but must hold an object", path.string(),
                     value.type_name());
  return value;
}

std::string dumpJson(const json &value, int indent) {
  json strict = value;
  tagNumbers(strict);
  return strict.dump(indent, ' ', false, json::error_handler_t::replace);
}

std::string readModelConfig(const fs::path &folder, std::string_view overrides) {
  if (!isFile(folder / "config.json"))
    throw InputError("model: {} is not a folder with a config.json; name a Hugging Face model "
                     "folder",
                     folder.string());
  json config = readJsonObject(folder / "config.json");
  json changes = parseJson(overrides, "model_overrides");
  if (!changes.is_object())
    throw InputError("model_overrides is a {}, but must map config.json keys to values",
                     changes.type_name());
  // To replace a whole sub-config would quietly put its other keys at their defaults.
  for (const auto &[key, value] : changes.items())
    if (key.ends_with("_config") && value.is_object() && config[key].is_object())
      config[key].update(value);
    else
      config[key] = value;
  return dumpJson(config);
}

// The library writes nothing but UTF-8, so the bytes pass through it as Latin-1.
std::string requestText(const nlohmann::json &request) {
  std::string text = fromLatin1(request).dump(), bytes;
  for (auto at = text.begin(); at != text.end(); ++at)
    bytes += *at == '\xC2' ? *++at : *at == '\xC3' ? char(*++at | 0x40) : *at;
  return bytes;
}

} // namespace lfc
