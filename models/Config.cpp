#include "models/Config.h"

#include "llvm/ADT/StringExtras.h"

#include <nlohmann/json.hpp>

using namespace llvm;

namespace lfc::models {

const json::Value *Config::find(StringRef key) {
  read.insert(key);
  const json::Value *value = values.get(key);
  return value && value->kind() != json::Value::Null ? value : nullptr;
}

template <typename T>
T Config::use(StringRef key, T value) {
  if (used)
    (*used)[key.str()] = value;
  return value;
}

void Config::refuse(StringRef key, const Twine &needed) const {
  const json::Value *value = values.get(key);
  throw ConfigError("{0}{1} is {2}, but lfc needs {3}", prefix, key,
                    value ? formatv("{0}", *value).str() : "missing", needed.str());
}

StringRef Config::either(StringRef winner, StringRef key) {
  if (!has(winner))
    return key;
  if (has(key) && *find(key) != *find(winner))
    hide(key, winner);
  return winner;
}

int64_t Config::integer(StringRef key, int64_t fallback, int64_t least, int64_t most) {
  const json::Value *value = find(key);
  std::optional<int64_t> number = value ? value->getAsInteger() : fallback;
  if (!number || *number < least || *number > most)
    refuse(key, formatv("a whole number from {0} to {1}", least, most));
  return use(key, *number);
}

double Config::positive(StringRef key, std::optional<double> fallback) {
  const json::Value *value = find(key);
  std::optional<double> number = value ? value->getAsNumber() : fallback;
  if (!number || *number < 1e-37 || *number > 1e38)
    refuse(key, "a number above 0, from 1e-37 to 1e38");
  return use(key, *number);
}

std::vector<int64_t> Config::integers(StringRef key) {
  std::vector<int64_t> numbers;
  llvm::json::Path::Root root;
  if (const llvm::json::Value *value = find(key); value && !fromJSON(*value, numbers, root))
    refuse(key, "a list of whole numbers");
  return use(key, numbers);
}

double Config::positiveOrNone(StringRef key, double fallback) {
  return isNull(key) ? 0 : positive(key, fallback);
}

std::vector<double> Config::positives(StringRef key, int64_t count) {
  const json::Value *value = find(key);
  std::vector<double> numbers;
  json::Path::Root root;
  if (!value || !fromJSON(*value, numbers, root) || std::ssize(numbers) != count ||
      any_of(numbers, [](double number) { return number < 1e-37 || number > 1e38; }))
    refuse(key, formatv("a list of {0} numbers above 0", count));
  return numbers;
}

int64_t Config::forAllLayers(StringRef key, int64_t fallback, int64_t least, int64_t most) {
  if (!has(key) || !find(key)->getAsArray())
    return integer(key, fallback, least, most);
  std::vector<int64_t> each = integers(key);
  if (each.empty() || !all_equal(each) || each.front() < least || each.front() > most)
    refuse(key, formatv("the same whole number, from {0} to {1}, for every layer", least, most));
  return each.front();
}

double Config::share(StringRef key, double fallback) {
  const json::Value *value = find(key);
  std::optional<double> number = value ? value->getAsNumber() : fallback;
  if (!number || *number < 0 || static_cast<float>(*number) >= 1)
    refuse(key, "a number from 0 to below 1");
  return use(key, *number);
}

std::pair<double, double> Config::interval(StringRef key) {
  const json::Value *value = find(key);
  if (!value)
    return {0, INFINITY};
  const json::Value infinity = json::Object{{"__float__", "Infinity"}}; // as transformers writes it
  std::optional<double> low, high;
  if (const json::Array *ends = value->getAsArray(); ends && ends->size() == 2) {
    low = ends->front().getAsNumber();
    high = ends->back() == infinity ? INFINITY : ends->back().getAsNumber();
  }
  if (!low || !high || *low < 0 || *low > 1e38 || *high < *low)
    refuse(key, "a list of two numbers from 0 on, the lower first");
  return {*low, *high};
}

bool Config::flag(StringRef key, bool fallback) {
  const json::Value *value = find(key);
  std::optional<bool> truth = value ? value->getAsBoolean() : fallback;
  if (!truth)
    refuse(key, "true or false");
  return use(key, *truth);
}

std::string Config::choice(StringRef key, StringRef fallback, ArrayRef<StringRef> choices) {
  const json::Value *value = find(key);
  std::optional<StringRef> text = value ? value->getAsString() : fallback;
  if (!text || !is_contained(choices, *text))
    refuse(key, "one of: " + join(choices, ", "));
  return use(key, text->str());
}

std::vector<std::string> Config::choices(StringRef key, int64_t count,
                                         ArrayRef<StringRef> choices) {
  const json::Value *value = find(key);
  std::vector<std::string> texts;
  json::Path::Root root;
  if (value && (!fromJSON(*value, texts, root) || std::ssize(texts) != count ||
                !all_of(texts, [&](StringRef text) { return is_contained(choices, text); })))
    refuse(key, formatv("a list of {0} entries, each one of: {1}", count, join(choices, ", ")));
  return use(key, texts);
}

bool Config::listsEnding(StringRef key, StringRef ending) {
  const llvm::json::Value *value = find(key);
  const llvm::json::Array *names = value ? value->getAsArray() : nullptr;
  return names && llvm::any_of(*names, [&](const llvm::json::Value &name) {
           return name.getAsString().value_or("").ends_with(ending);
         });
}

Config Config::object(StringRef key) {
  const json::Value *value = find(key);
  if (value && !value->getAsObject())
    refuse(key, "an object");
  return Config(value ? *value->getAsObject() : json::Object(), (prefix + key + ".").str(),
                used ? &(*used)[key.str()] : nullptr);
}

void Config::refuseUnless(StringRef key, const json::Value &neutral) {
  const json::Value *value = find(key);
  if (value && *value != neutral)
    refuse(key, formatv("{0}: it does not implement other values", neutral));
}

void Config::refuseUnread() const {
  for (const auto &[key, value] : values)
    if (!wasRead(key) && value.kind() != json::Value::Null)
      refuse(key, "it to be absent: model_overrides sets it, and it would have no effect");
}

} // namespace lfc::models
