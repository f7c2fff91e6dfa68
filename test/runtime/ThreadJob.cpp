#include "test/runtime/ThreadJob.h"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <thread>

namespace lfc::test {
namespace {

struct Call {
  enum Kind { None, Gather, Send, Receive } kind = None;
  int peer = 0;
  std::span<const std::byte> out;
  std::span<std::byte> in;
};

/// Whoever arrives last at a call completes it for all who take part.
class Exchange {
public:
  explicit Exchange(int size) : waiting(size), running(size) {}

  int size() const { return static_cast<int>(waiting.size()); }
  size_t largestMessage() const { return largest; }

  void meet(int rank, Call call) {
    std::unique_lock lock(mutex);
    waiting[rank] = call;
    --running;
    if (call.kind == Call::Gather)
      completeGather();
    else if (call.kind == Call::Send)
      completeMessage(rank, call.peer);
    else
      completeMessage(call.peer, rank);
    changed.notify_all();
    changed.wait(lock, [&] { return waiting[rank].kind == Call::None || running == 0; });
    if (waiting[rank].kind != Call::None)
      throw std::logic_error("deadlock, or calls that differ in length");
  }

  void leave() {
    std::scoped_lock lock(mutex);
    running = std::max(running - 1, 0);
    changed.notify_all();
  }

private:
  void completeGather() {
    size_t bytes = waiting[0].out.size();
    for (const Call &call : waiting)
      if (call.kind != Call::Gather || call.out.size() != bytes || call.in.size() != bytes * size())
        return;
    for (const Call &to : waiting)
      for (size_t from = 0; from < waiting.size(); ++from)
        std::ranges::copy(waiting[from].out, to.in.begin() + from * bytes);
    std::ranges::fill(waiting, Call{});
    running = size();
  }

  void completeMessage(int from, int to) {
    Call &send = waiting.at(from), &receive = waiting.at(to);
    if (send.kind != Call::Send || send.peer != to || receive.kind != Call::Receive ||
        receive.peer != from || send.out.size() != receive.in.size())
      return;
    std::ranges::copy(send.out, receive.in.begin());
    largest = std::max(largest, send.out.size());
    send = receive = {};
    running += 2;
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Call> waiting;
  int running;
  size_t largest = 0;
};

class ThreadJob : public runtime::Job {
public:
  ThreadJob(Exchange &exchange, int own) : exchange(exchange), own(own) {}

  int rank() const override { return own; }
  int size() const override { return exchange.size(); }
  void allGather(std::span<const std::byte> out, std::span<std::byte> all) override {
    exchange.meet(own, {Call::Gather, 0, out, all});
  }
  void send(int to, std::span<const std::byte> bytes) override {
    exchange.meet(own, {Call::Send, to, bytes, {}});
  }
  void receive(int from, std::span<std::byte> bytes) override {
    exchange.meet(own, {Call::Receive, from, {}, bytes});
  }
  [[noreturn]] void abort(int /*status*/) override { std::abort(); }

private:
  Exchange &exchange;
  int own;
};

struct Ending {
  std::exception_ptr error;
  std::string message = "no error";
  bool inOrder = true;
};

} // namespace

size_t runRanks(int size, const std::function<void(runtime::Job &)> &body) {
  Exchange exchange(size);
  std::vector<Ending> endings(size);
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank)
    threads[rank] = std::jthread([&, rank] {
      try {
        ThreadJob job(exchange, rank);
        body(job);
      } catch (const std::exception &error) {
        endings[rank] = {std::current_exception(), error.what(),
                         dynamic_cast<const runtime::SharedError *>(&error) != nullptr};
      }
      exchange.leave();
    });
  threads.clear();

  if (std::ranges::any_of(endings, [&](const Ending &ending) {
        return !ending.inOrder || ending.message != endings[0].message;
      })) {
    std::string report = "the ranks did not end together:";
    for (const Ending &ending : endings)
      report += "\n  " + ending.message;
    throw std::logic_error(report);
  }
  if (endings[0].error)
    std::rethrow_exception(endings[0].error);
  return exchange.largestMessage();
}

} // namespace lfc::test
