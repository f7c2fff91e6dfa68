#include "runtime/recipe/Scalars.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <string>
#include <utility>

namespace lfc::recipe {
namespace {

bool isDigit(char c) { return c >= '0' && c <= '9'; }

template <typename T>
std::optional<T> parseAll(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-"))
    text.remove_prefix(1);
  std::string bare;
  for (size_t i = 0; i < text.size(); ++i)
    if (text[i] != '_' || i == 0 || i + 1 == text.size() || !isDigit(text[i - 1]) ||
        !isDigit(text[i + 1]))
      bare += text[i];
  T value{};
  auto [end, error] = std::from_chars(bare.data(), bare.data() + bare.size(), value);
  if (error != std::errc() || end != bare.data() + bare.size())
    return std::nullopt;
  return value;
}

struct Quantity {
  std::optional<double> amount;
  std::string_view unit;
};

/// Takes a number and its unit off the front of `text`.
Quantity takeQuantity(std::string_view &text) {
  auto takeWhile = [&](auto matches) {
    std::string_view taken(text.begin(), std::ranges::find_if_not(text, matches));
    text.remove_prefix(taken.size());
    return taken;
  };
  auto isSpace = [](char c) { return c == ' '; };
  Quantity quantity;
  quantity.amount =
      parseNumber(takeWhile([](char c) { return isDigit(c) || c == '.' || c == '_'; }));
  takeWhile(isSpace);
  quantity.unit = takeWhile([](unsigned char c) { return std::isalpha(c) != 0; });
  takeWhile(isSpace);
  return quantity;
}

/// Only H:MM:SS, since people and schedulers disagree on what `3:50` means.
std::optional<double> parseClock(std::string_view text) {
  size_t colon = text.find(':');
  if (text.size() != colon + 6 || text[colon + 3] != ':')
    return std::nullopt;
  auto hours = parseAll<uint32_t>(text.substr(0, colon));
  auto minutes = parseAll<uint32_t>(text.substr(colon + 1, 2));
  auto seconds = parseAll<uint32_t>(text.substr(colon + 4));
  if (!hours || !minutes || !seconds || *minutes >= 60 || *seconds >= 60)
    return std::nullopt;
  return *hours * 3600.0 + *minutes * 60.0 + *seconds;
}

} // namespace

bool equalsIgnoringCase(std::string_view a, std::string_view b) {
  auto lower = [](unsigned char c) { return std::tolower(c); };
  return std::ranges::equal(a, b, {}, lower, lower);
}

std::optional<bool> parseBool(std::string_view text) {
  for (auto [yes, no] : {std::pair{"true", "false"}, {"yes", "no"}, {"on", "off"}})
    if (equalsIgnoringCase(text, yes) || equalsIgnoringCase(text, no))
      return equalsIgnoringCase(text, yes);
  return std::nullopt;
}

std::optional<double> parseNumber(std::string_view text) {
  auto number = parseAll<double>(text);
  return number && std::isfinite(*number) ? number : std::nullopt;
}

std::optional<uint64_t> parseCount(std::string_view text) {
  if (auto exact = parseAll<uint64_t>(text))
    return exact;
  auto number = parseNumber(text);
  if (!number || *number < 0 || *number > 0x1p53 || *number != std::floor(*number))
    return std::nullopt;
  return uint64_t(*number);
}

std::optional<double> parseDuration(std::string_view text) {
  if (text.find(':') != std::string_view::npos)
    return parseClock(text);
  constexpr std::pair<std::string_view, double> units[] = {
      {"d", 86400}, {"h", 3600}, {"m", 60}, {"min", 60}, {"s", 1}};
  double seconds = 0;
  do {
    Quantity part = takeQuantity(text);
    const auto *unit = std::ranges::find(units, part.unit, [](auto entry) { return entry.first; });
    if (!part.amount || unit == std::end(units))
      return std::nullopt;
    seconds += *part.amount * unit->second;
  } while (!text.empty());
  return seconds;
}

std::optional<uint64_t> parseSize(std::string_view text) {
  if (auto bytes = parseCount(text))
    return bytes;
  auto [amount, unit] = takeQuantity(text);
  if (!amount || unit.empty() || !text.empty())
    return std::nullopt;
  size_t power = std::string_view("BKMGT").find(char(std::toupper(unit.front())));
  std::string_view rest = unit.substr(1);
  bool binary = rest.empty() || equalsIgnoringCase(rest, "iB");
  if (power == std::string_view::npos || (power == 0 && !rest.empty()) ||
      !(binary || equalsIgnoringCase(rest, "B")))
    return std::nullopt;
  double bytes = *amount * std::pow(binary ? 1024.0 : 1000.0, double(power));
  return bytes < 0x1p63 ? std::optional(uint64_t(bytes)) : std::nullopt;
}

} // namespace lfc::recipe
