#include "models/Config.h"

#include "llvm/ADT/StringExtras.h"

using namespace llvm;

namespace lfc::models {
namespace {

using nlohmann::json;

/// Whether `value` is a T, or a list of what T holds. A whole number may be written as 4.0.
template <typename T>
bool holds(const json &value) {
  if constexpr (std::is_same_v<T, bool>)
    return value.is_boolean();
  else if constexpr (std::is_same_v<T, std::string>)
    return value.is_string();
  else if constexpr (std::is_same_v<T, double>)
    return value.is_number();
  else if constexpr (std::is_same_v<T, int64_t>)
    return value.is_number() && std::fmod(value.get<double>(), 1) == 0 &&
           std::abs(value.get<double>()) < 0x1p63;
  else
    return value.is_array() && all_of(value, holds<typename T::value_type>);
}

bool isPositive(double number) { return number >= 1e-37 && number <= 1e38; }

} // namespace

const json *Config::find(StringRef key) {
  read.insert(key);
  auto entry = values.find(key.str());
  return entry == values.end() || entry->is_null() ? nullptr : &*entry;
}

void Config::refuse(StringRef key, const Twine &needed) const {
  auto entry = values.find(key.str());
  throw ConfigError("{0}{1} is {2}, but lfc needs {3}", prefix, key,
                    entry == values.end() ? "missing" : entry->dump(), needed.str());
}

StringRef Config::either(StringRef winner, StringRef key) {
  if (!has(winner))
    return key;
  if (has(key) && *find(key) != *find(winner))
    hide(key, winner);
  return winner;
}

template <typename T>
T Config::get(StringRef key, std::optional<T> fallback, const Twine &needed,
              function_ref<bool(const T &)> suits) {
  if (const json *value = find(key))
    fallback = holds<T>(*value) ? std::optional(value->get<T>()) : std::nullopt;
  if (!fallback || (suits && !suits(*fallback)))
    refuse(key, needed);
  if (used)
    (*used)[key.str()] = *fallback;
  return *fallback;
}

int64_t Config::integer(StringRef key, int64_t fallback, int64_t least, int64_t most) {
  return get<int64_t>(key, fallback, formatv("a whole number from {0} to {1}", least, most),
                      [&](int64_t number) { return number >= least && number <= most; });
}

double Config::positive(StringRef key, std::optional<double> fallback) {
  return get<double>(key, fallback, "a number above 0, from 1e-37 to 1e38", isPositive);
}

std::vector<int64_t> Config::integers(StringRef key) {
  return get<std::vector<int64_t>>(key, std::vector<int64_t>(), "a list of whole numbers");
}

double Config::positiveOrNone(StringRef key, double fallback) {
  return isNull(key) ? 0 : positive(key, fallback);
}

std::vector<double> Config::positives(StringRef key, int64_t count) {
  return get<std::vector<double>>(
      key, std::nullopt, formatv("a list of {0} numbers above 0", count),
      [&](const auto &list) { return std::ssize(list) == count && all_of(list, isPositive); });
}

int64_t Config::forAllLayers(StringRef key, int64_t fallback, int64_t least, int64_t most) {
  if (!has(key) || !find(key)->is_array())
    return integer(key, fallback, least, most);
  std::vector<int64_t> each = integers(key);
  if (each.empty() || !all_equal(each) || each.front() < least || each.front() > most)
    refuse(key, formatv("the same whole number, from {0} to {1}, for every layer", least, most));
  return each.front();
}

double Config::fraction(StringRef key, double fallback) {
  return get<double>(key, fallback, "a number from 0 to below 1",
                     [](double number) { return number >= 0 && static_cast<float>(number) < 1; });
}

std::pair<double, double> Config::interval(StringRef key) {
  json ends = has(key) ? *find(key) : json{0, INFINITY};
  const json infinity = {{"__float__", "Infinity"}}; // as transformers writes it
  if (ends.is_array() && ends.size() == 2 && ends[1] == infinity)
    ends[1] = INFINITY;
  if (!holds<std::vector<double>>(ends) || ends.size() != 2 || ends[0] < 0 || ends[0] > 1e38 ||
      ends[1] < ends[0])
    refuse(key, "a list of two numbers from 0 on, the lower first");
  return {ends[0].get<double>(), ends[1].get<double>()};
}

bool Config::flag(StringRef key, bool fallback) {
  return get<bool>(key, fallback, "true or false");
}

std::string Config::choice(StringRef key, StringRef fallback, ArrayRef<StringRef> choices) {
  return get<std::string>(key, fallback.str(), "one of: " + join(choices, ", "),
                          [&](StringRef text) { return is_contained(choices, text); });
}

std::vector<std::string> Config::choices(StringRef key, std::optional<int64_t> count,
                                         ArrayRef<StringRef> choices) {
  auto isChoice = [&](StringRef text) { return is_contained(choices, text); };
  return get<std::vector<std::string>>(
      key, std::vector<std::string>(),
      formatv("a list of {0} entries, each one of: {1}",
              count ? std::to_string(*count) : "1 to " + std::to_string(deepest),
              join(choices, ", ")),
      [&](const auto &list) {
        int64_t needed = count.value_or(std::clamp<int64_t>(list.size(), 1, deepest));
        return !has(key) || (std::ssize(list) == needed && all_of(list, isChoice));
      });
}

std::string Config::letters(StringRef key, StringRef fallback, StringRef alphabet) {
  return get<std::string>(
      key, fallback.str(), formatv("1 to {0} letters of {1}", deepest, alphabet),
      [&](StringRef text) {
        return !text.empty() && text.size() <= deepest && text.ltrim(alphabet).empty();
      });
}

bool Config::listsEnding(StringRef key, StringRef ending) {
  const json *value = find(key);
  return value && value->is_array() && any_of(*value, [&](const json &name) {
           return name.is_string() && name.get<std::string>().ends_with(ending);
         });
}

Config Config::object(StringRef key) {
  const json *value = find(key);
  if (value && !value->is_object())
    refuse(key, "an object");
  return Config(value ? *value : json::object(), (prefix + key + ".").str(),
                used ? &(*used)[key.str()] : nullptr);
}

void Config::refuseUnless(StringRef key, const json &neutral) {
  const json *value = find(key);
  if (value && *value != neutral)
    refuse(key, neutral.dump() + ": it does not implement other values");
}

void Config::requireDivisor(StringRef key, int64_t value, StringRef wholeKey, int64_t whole) const {
  if (whole % value != 0)
    throw ConfigError("{0}{1} is {2}, but must divide {3}, {4}", prefix, key, value, wholeKey,
                      whole);
}

void Config::refuseUnread(StringRef reason) const {
  for (const auto &[key, value] : values.items())
    if (!wasRead(key) && !value.is_null())
      refuse(key, "it to be absent: " + reason);
}

} // namespace lfc::models
