#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <string_view>
#include <utility>

namespace lfc {

/// Messages for people. A log that cannot be written never stops a run.
class Log {
public:
  /// Without a stream it is silent, as all ranks but the first are.
  explicit Log(std::FILE *stream);
  Log(Log &&) = delete;
  ~Log() { endStatus(); }

  template <typename... Args>
  void note(fmt::format_string<Args...> format, Args &&...args) {
    line(fmt::format(format, std::forward<Args>(args)...));
  }

  /// A line that stays.
  void line(std::string_view text);
  /// On a terminal, a line that the next one replaces; elsewhere, one that stays.
  void status(std::string_view text);
  std::FILE *file() const { return stream; }
  bool isTerminal() const { return terminal; }

private:
  void write(std::string_view text);
  void endStatus();

  std::FILE *stream;
  bool terminal;
  bool statusShown = false;
};

} // namespace lfc
