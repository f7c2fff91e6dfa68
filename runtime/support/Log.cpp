#include "runtime/support/Log.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

namespace lfc {

constexpr std::string_view eraseLine = "\r\x1b[K";

Log::Log(std::FILE *stream) : stream(stream), terminal(stream && isatty(fileno(stream)) != 0) {}

void Log::line(std::string_view text) {
  if (!stream)
    return;
  if (std::exchange(statusShown, false))
    write(eraseLine);
  write(text);
  write("\n");
  std::fflush(stream);
}

void Log::status(std::string_view text) {
  if (!terminal) {
    line(text);
    return;
  }
  // A line that wraps could not be erased.
  winsize window{};
  if (ioctl(fileno(stream), TIOCGWINSZ, &window) == 0 && window.ws_col > 1)
    text = text.substr(0, window.ws_col - 1);
  write(eraseLine);
  write(text);
  std::fflush(stream);
  statusShown = true;
}

void Log::write(std::string_view text) { std::fwrite(text.data(), 1, text.size(), stream); }

void Log::endStatus() {
  if (std::exchange(statusShown, false))
    write("\n");
}

} // namespace lfc
