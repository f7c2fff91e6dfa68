// Numbers as people read them.

#pragma once

#include <fmt/core.h>

#include <cmath>
#include <cstdint>
#include <string>

namespace lfc::pages {

inline std::string withCommas(uint64_t count) {
  std::string digits = std::to_string(count);
  for (size_t end = digits.size(); end > 3; end -= 3)
    digits.insert(end - 3, ",");
  return digits;
}

inline std::string formatRate(double rate) {
  return rate >= 100 && rate < 1e18 ? withCommas(std::llround(rate)) : fmt::format("{:.3g}", rate);
}

inline std::string formatBytes(uint64_t bytes) {
  for (auto [unit, shift] : {std::pair{"GiB", 30}, {"MiB", 20}, {"KiB", 10}})
    if (bytes >> shift)
      return fmt::format("{:.2f} {}", std::ldexp(static_cast<double>(bytes), -shift), unit);
  return fmt::format("{} B", bytes);
}

inline std::string formatSeconds(double seconds) {
  return seconds < 0.9995 ? fmt::format("{:.3g} ms", seconds * 1e3)
         : seconds < 100  ? fmt::format("{:.2f} s", seconds)
         : seconds < 7200 ? fmt::format("{:.0f} s", seconds)
                          : fmt::format("{:.1f} h", seconds / 3600);
}

inline std::string formatShare(double share) { return fmt::format("{:.1f}%", 100 * share); }

} // namespace lfc::pages
