#include "runtime/ranks/Job.h"

#include "runtime/support/Error.h"

#include <algorithm>
#include <cstdlib>

namespace lfc::runtime {
namespace {

class SoleJob final : public Job {
public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void allGather(std::span<const std::byte> own, std::span<std::byte> all) override {
    std::ranges::copy(own, all.begin());
  }
  void send(int, std::span<const std::byte>) override { refuseMessage(); }
  void receive(int, std::span<std::byte>) override { refuseMessage(); }
  [[noreturn]] void abort(int status) override { std::_Exit(status); }

private:
  static void refuseMessage() { throw std::logic_error("a rank that is alone has no peer"); }
};

enum class Result : uint8_t { Done, BadInput, Failed };

std::string broadcastFrom(Job &job, int root, std::string text) {
  text.resize(gatherValues<uint64_t>(job, text.size())[root]);
  // A binomial tree: in each round, every rank that has the text passes it to one that has not.
  int size = job.size(), place = (job.rank() - root + size) % size;
  for (int reached = 1; reached < size && !text.empty(); reached *= 2) {
    if (place < reached && place + reached < size)
      job.send((job.rank() + reached) % size, std::as_bytes(std::span(text)));
    else if (place >= reached && place < 2 * reached)
      job.receive((job.rank() - reached + size) % size, std::as_writable_bytes(std::span(text)));
  }
  return text;
}

} // namespace

Job &soleJob() {
  static SoleJob job;
  return job;
}

void together(Job &job, const std::function<void()> &work) {
  Result own = Result::Failed;
  std::string message;
  try {
    work();
    own = Result::Done;
  } catch (const InputError &error) {
    own = Result::BadInput;
    message = error.what();
  } catch (const std::bad_alloc &) {
    message = "out of memory";
  } catch (const std::exception &error) {
    message = error.what();
  }

  std::vector<Result> results = gatherValues(job, own);
  auto first = std::ranges::find_if(results, [](Result result) { return result != Result::Done; });
  if (first == results.end())
    return;
  auto rank = static_cast<int>(first - results.begin());
  message = broadcastFrom(job, rank, std::move(message));
  if (rank != 0)
    message = fmt::format("rank {}: {}", rank, message);
  if (*first == Result::BadInput)
    throw Shared<InputError>("{}", message);
  throw Shared<RunError>("{}", message);
}

std::string broadcast(Job &job, std::string text) { return broadcastFrom(job, 0, std::move(text)); }

std::string collect(Job &job, const std::string &own) {
  std::vector<uint64_t> sizes = gatherValues<uint64_t>(job, own.size());
  if (job.rank() != 0) {
    if (!own.empty())
      job.send(0, std::as_bytes(std::span(own)));
    return {};
  }
  std::string all = own;
  for (int rank = 1; rank < job.size(); ++rank) {
    all.resize(all.size() + sizes[rank]);
    if (sizes[rank] > 0)
      job.receive(rank, std::as_writable_bytes(std::span(all).last(sizes[rank])));
  }
  return all;
}

} // namespace lfc::runtime
