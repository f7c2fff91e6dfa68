// The ways that people write numbers, times and sizes. Each gives nothing for any other text.

#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace lfc::recipe {

/// `true` and `false`, and YAML 1.1's `yes`, `no`, `on` and `off`, in any case.
std::optional<bool> parseBool(std::string_view text);

/// A finite number: `0.1`, `.5`, `1e-4`, `10_000`.
std::optional<double> parseNumber(std::string_view text);

/// A whole number from 0: `10_000`, `1e4`, `100.0`.
std::optional<uint64_t> parseCount(std::string_view text);

/// Seconds, from `90s`, `1.5h`, `3h50m`, `2d` or `3:50:00`.
std::optional<double> parseDuration(std::string_view text);

/// Bytes, from `70GiB`, `1.5 GB` or a count. `70G` is 70 GiB, as it is to Slurm.
std::optional<uint64_t> parseSize(std::string_view text);

bool equalsIgnoringCase(std::string_view a, std::string_view b);

} // namespace lfc::recipe
