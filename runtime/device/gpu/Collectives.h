#pragma once

#include "runtime/device/Rounds.h"
#include "runtime/device/gpu/base/Gpu.h"
#include "runtime/ranks/Faults.h"

#include <array>

namespace lfc::runtime::gpu {

/// The functions of a library in the manner of NCCL, by their roles in a target description.
struct Collectives {
  /// Throws InputError where there is none.
  explicit Collectives(const Binding &binding) : library(binding, "collectives") {}

  /// What one member of a communicator makes, and passes to the others.
  struct Id {
    std::array<char, 128> bytes;
  };
  std::string makeId() const;
  std::string describe(Status result) const;
  void check(Status result, std::string_view action) const;

  using Handle = struct OpaqueCommunicator *;
  Library library;
  const char *(*errorName)(Status) = library.required("error_name");
  const char *(*lastError)(Handle) = library.optional("last_error");
  Call<Handle, Status *> asyncError = library.optional("async_error");
  Call<Id *> fillId = library.required("make_id");
  Call<Handle *, int, Id, int> join = library.required("join");
  Call<Handle> destroy = library.required("destroy");
  Call<Handle> abort = library.required("abort");
  Call<> beginGroup = library.required("begin_group");
  Call<> endGroup = library.required("end_group");
  using Reduce = Call<const void *, void *, size_t, int, int, Handle, Stream>;
  Reduce allReduce = library.required("all_reduce");
  Reduce reduceScatter = library.required("reduce_scatter");
  Call<const void *, void *, size_t, int, Handle, Stream> allGather =
      library.required("all_gather");
  Call<const void *, size_t, int, int, Handle, Stream> send = library.required("send");
  Call<void *, size_t, int, int, Handle, Stream> receive = library.required("receive");
  int sum = library.value("sum"), u8 = library.value("u8"), i32 = library.value("i32"),
      f32 = library.value("f32"), bf16 = library.value("bf16");
};

/// One member's end of a communicator. Calls put work on a stream, and take device addresses. Any
/// of them may block until a peer connects, or until earlier work has left room in a queue.
class Communicator {
public:
  /// On the current GPU. Blocks until all members have come. `api` must outlive it.
  Communicator(const Collectives &api, const std::string &id, int size, int own);
  Communicator(const Communicator &) = delete;
  Communicator &operator=(const Communicator &) = delete;
  /// Waits for its work, and for its graphs to be destroyed.
  ~Communicator();
  /// Gives up the work in flight, and leaves nothing to use. It may wait for the kernels of another
  /// communicator, so all are to be aborted in one group.
  void abort();

  void enqueue(const schema::Collective &collective, const Gpu &gpu, Stream stream);
  /// For one round of a collective that goes by routes.
  void enqueue(const schema::Collective &collective, const Routing &routing, uint32_t round,
               const Gpu &gpu, Stream stream);
  /// Passes a byte each way between all members. Sends connect by peer, whatever their size.
  void greetAll(void *source, void *target, Stream stream);
  void allGather(const void *source, void *all, uint64_t ownBytes, Stream stream);
  void send(const void *data, uint64_t bytes, int to, Stream stream);
  void receive(void *data, uint64_t bytes, int from, Stream stream);

private:
  /// A send or a receive. It is the `turn`-th of its collective with that peer in that direction.
  struct Message {
    uint32_t turn;
    int peer;
    bool isSend;
    void *data;
    uint64_t bytes;
  };

  void enqueueRow(const schema::Collective &collective, std::span<std::byte> source,
                  std::span<std::byte> target, const Gpu &gpu, Stream stream);
  /// Notes this member's ends of a message, if it has any.
  void post(int from, int to, void *source, void *target, uint64_t bytes);
  /// A message each way with each member, whose ends lie `step` apart from member to member.
  void postToAll(std::byte *source, std::byte *target, uint64_t step, uint64_t bytes);
  void enqueuePosted(Stream stream);

  const Collectives &api;
  int size, own;
  Collectives::Handle handle = nullptr;
  std::vector<Message> posted;
  /// How many of those go to each member, and come from each.
  std::vector<uint32_t> sendCounts, receiveCounts;
  std::optional<LinkProbe> probe;
};

} // namespace lfc::runtime::gpu
