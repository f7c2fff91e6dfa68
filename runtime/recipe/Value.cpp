#include "runtime/recipe/Value.h"

#include "runtime/recipe/Equivalents.h"
#include "runtime/recipe/Scalars.h"
#include "runtime/support/Error.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

namespace lfc::recipe {
namespace fs = std::filesystem;
namespace {

std::string plainScalarToJson(const std::string &text) {
  if (equalsIgnoringCase(text, "true") || equalsIgnoringCase(text, "false"))
    return *parseBool(text) ? "true" : "false";
  auto number = parseNumber(text);
  if (!number)
    return quote(text);
  // 1e4 is a float to YAML and to Python, and config.json tells the two kinds apart.
  auto isFloat = [](const std::string &s) { return s.find_first_of(".eE") != std::string::npos; };
  std::string json = fmt::format("{}", *number);
  return isFloat(text) && !isFloat(json) ? json + ".0" : json;
}

std::string toJson(const Node &node) {
  if (node.kind == Node::Kind::Null)
    return "null";
  if (node.kind == Node::Kind::Scalar)
    return node.quoted ? quote(node.text) : plainScalarToJson(node.text);
  bool isMap = node.kind == Node::Kind::Map;
  std::vector<std::string> members;
  members.reserve(node.children.size());
  for (const Node &child : node.children)
    members.push_back((isMap ? quote(child.key) + ":" : "") + toJson(child));
  return fmt::format("{}{}{}", isMap ? '{' : '[', fmt::join(members, ","), isMap ? '}' : ']');
}

/// Removes `.` and `..` as the file system would. The last name stays even if it is a link, since
/// it may be a prefix, or carry the extension that tells a file's kind.
fs::path tidy(const fs::path &path) {
  bool named = path.has_filename() && path.filename() != "." && path.filename() != "..";
  std::error_code error;
  fs::path folder = fs::weakly_canonical(named ? path.parent_path() : path, error);
  if (error)
    return path;
  if (named)
    return folder / path.filename();
  return folder.has_filename() ? folder : folder.parent_path();
}

} // namespace

bool Value::is(std::string_view word) {
  wordsTried.push_back(word);
  return means(word);
}

bool Value::means(std::string_view yaml) const {
  if (node.kind == Node::Kind::Null)
    return yaml == "none";
  if (node.kind != Node::Kind::Scalar)
    return toYaml(node) == yaml;
  if (auto number = parseNumber(yaml))
    return number == parseNumber(node.text);
  if (auto truth = parseBool(yaml))
    return truth == parseBool(node.text);
  return equalsIgnoringCase(node.text, yaml);
}

const std::string &Value::text(std::string_view needed) {
  if (node.kind != Node::Kind::Scalar || node.text.empty() ||
      node.text.find('\0') != std::string::npos)
    refuse(needed);
  return node.text;
}

bool Value::boolean() {
  if (auto value = parseBool(node.text))
    return *value;
  refuse("true or false");
}

int64_t Value::integer(int64_t least, int64_t most) {
  auto value = parseCount(node.text);
  if (value && *value >= uint64_t(least) && *value <= uint64_t(most))
    return int64_t(*value);
  refuse(fmt::format("a whole number from {} to {}", least, most));
}

uint64_t Value::seed() {
  if (auto value = parseCount(node.text))
    return *value;
  refuse("a whole number from 0 to 2^64 - 1");
}

double Value::number(const Range &range) {
  if (auto value = parseNumber(node.text); value && range.holds(*value))
    return *value;
  refuse(range.description);
}

double Value::seconds() {
  if (auto value = parseDuration(node.text); value && *value > 0 && std::isfinite(*value))
    return *value;
  refuse("a time such as 90s, 30m or 3h50m");
}

uint64_t Value::bytes() {
  if (auto count = parseCount(node.text); count && *count > 0 && *count < (1 << 20))
    object(fmt::format("needs a unit, as in {}GiB", *count));
  if (auto value = parseSize(node.text); value && *value > 0)
    return *value;
  refuse("a size such as 70GiB");
}

std::string Value::oneOf(std::initializer_list<std::string_view> words) {
  for (std::string_view word : words)
    if (is(word))
      return std::string(word);
  refuse("");
}

std::string Value::expanded(std::string_view needed) {
  auto variable = [&](const std::string &variableName) {
    const char *value = std::getenv(variableName.c_str());
    if (!value || !*value)
      object(fmt::format("the environment variable {} is not set; export it, or write the path out",
                         variableName));
    return value;
  };
  std::string_view rest = text(needed);
  std::string result;
  if (rest == "~" || rest.starts_with("~/")) {
    result = variable("HOME");
    rest.remove_prefix(1);
  }
  while (!rest.empty()) {
    if (rest.starts_with("$${")) {
      result += "${";
      rest.remove_prefix(3);
    } else if (rest.starts_with("${")) {
      size_t close = rest.find('}');
      if (close == std::string_view::npos)
        object("its `${` has no closing `}`");
      result += variable(std::string(rest.substr(2, close - 2)));
      rest.remove_prefix(close + 1);
    } else {
      result += rest.front();
      rest.remove_prefix(1);
    }
  }
  return result;
}

fs::path Value::locate(std::string_view needed) {
  fs::path path = origin.folder / expanded(needed);
  return path.is_absolute() ? tidy(path) : path;
}

fs::path Value::path(std::string_view needed) {
  fs::path path = locate(needed);
  replace(path.string());
  return path;
}

void Value::replace(std::string_view literal) { node.text = literalPath(literal).text; }

std::vector<Value> Value::items(std::string_view needed) {
  if (node.kind != Node::Kind::List || node.children.empty())
    refuse(needed);
  std::vector<Value> values;
  values.reserve(node.children.size());
  for (Node &child : node.children)
    values.emplace_back(fmt::format("{}[{}]", name, values.size()), child, origin);
  return values;
}

std::vector<Value> Value::members(std::initializer_list<std::string_view> keys) {
  std::vector<Value> values;
  for (std::string_view key : keys)
    if (auto found = std::ranges::find(node.children, key, &Node::key);
        found != node.children.end())
      values.emplace_back(fmt::format("{}.{}", name, key), *found, origin);
  if (values.size() != keys.size() || node.children.size() != keys.size())
    refuse(fmt::format("{{{}: ...}}", fmt::join(keys, ": ..., ")));
  return values;
}

std::vector<std::optional<Value>> Value::someMembers(std::initializer_list<std::string_view> keys) {
  if (node.kind != Node::Kind::Map)
    refuse(fmt::format("a map with some of the keys {}", fmt::join(keys, ", ")));
  std::vector<std::optional<Value>> values(keys.size());
  for (Node &child : node.children) {
    const auto *key = std::ranges::find(keys, child.key);
    if (key == keys.end())
      object(explainEquivalent(child.key).value_or(
          fmt::format("{} is none of its keys, which are {}", child.key, fmt::join(keys, ", "))));
    values[key - keys.begin()].emplace(fmt::format("{}.{}", name, *key), child, origin);
  }
  return values;
}

std::string Value::jsonObject() {
  if (node.kind != Node::Kind::Map)
    refuse("a map, such as {KEY: VALUE}");
  return toJson(node);
}

void Value::refuse(std::string_view needed) const {
  std::vector<std::string_view> forms = wordsTried;
  if (!needed.empty())
    forms.push_back(needed);
  std::string_view last = forms.back();
  forms.pop_back();
  object(fmt::format("must be {}{}{}", fmt::join(forms, ", "), forms.empty() ? "" : " or ", last));
}

void Value::object(std::string_view objection) const {
  throw InputError("{}: {} is {}, but {}", origin.place, name,
                   node.kind == Node::Kind::Null ? "empty" : toYaml(node), objection);
}

Node literalPath(std::string_view text) {
  std::string escaped;
  for (size_t i = 0; i < text.size(); ++i)
    escaped.append(text.substr(i).starts_with("${") ? 2 : 1, text[i]);
  return Node::scalar(escaped);
}

} // namespace lfc::recipe
