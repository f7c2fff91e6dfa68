#pragma once

#include <chrono>

namespace lfc {

using Clock = std::chrono::steady_clock;

inline constexpr double gibibyte = 1 << 30;

inline double secondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

} // namespace lfc
