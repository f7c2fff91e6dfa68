#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <thread>

namespace lfc {

/// Calls a function on a thread of its own, with a pause before each call, for as long as it lives.
/// Counting calls, unlike reading a clock, leaves out the time for which the process was suspended.
class Ticker {
public:
  Ticker(std::chrono::duration<double> pause, std::function<void()> tick)
      : thread([stopped = stop.get_future(), pause, tick = std::move(tick)] {
          while (stopped.wait_for(pause) == std::future_status::timeout)
            tick();
        }) {}

  ~Ticker() { stop.set_value(); }

private:
  std::promise<void> stop;
  std::jthread thread;
};

} // namespace lfc
