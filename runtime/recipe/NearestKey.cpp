#include "runtime/recipe/Equivalents.h"
#include "runtime/recipe/Keys.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <limits>
#include <numeric>

namespace lfc::recipe {
namespace {

size_t editDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (unsigned char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      size_t replaced = diagonal + (std::tolower(letter) != b[j - 1]);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

std::string_view lastPart(std::string_view name) { return name.substr(name.rfind('.') + 1); }

std::string_view nearestKey(std::string_view unknown) {
  std::string_view nearest;
  double least = std::numeric_limits<double>::infinity();
  auto consider = [&](std::string_view typed, std::string_view spelling, std::string_view meaning,
                      double penalty) {
    double score = (double(editDistance(typed, spelling)) + penalty) /
                   double(std::max(typed.size(), spelling.size()));
    if (spelling.starts_with(typed))
      score /= 2; // people leave endings off more often than they mistype
    if (score < least) {
      least = score;
      nearest = meaning;
    }
  };
  for (const Key &key : allKeys()) {
    std::string_view section = key.name.substr(0, key.name.find('.'));
    consider(unknown, key.name, key.name, 0);
    consider(unknown, section, section, 0);
    // The right name in the wrong section.
    consider(lastPart(unknown), lastPart(key.name), key.name, 0.1);
  }
  return nearest;
}

} // namespace

std::string explainUnknownKey(std::string_view name) {
  if (std::optional<std::string> answer = explainEquivalent(name))
    return *answer;
  return fmt::format("unknown key {}; the nearest is {}", name, nearestKey(name));
}

} // namespace lfc::recipe
