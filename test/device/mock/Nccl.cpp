// libnccl, among processes. A message is a file, and a send lasts until it has been received. As
// the real one would hang, this aborts where members' calls do not match. It refuses a group with
// two sends to one peer, or two receives from one, on which NCCL 2.28 can deadlock; and a call in a
// capture, whose graph the real driver crashes on.

#include "test/device/Bf16.h"
#include "test/device/mock/MockGpu.h"

#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <utility>

using namespace lfc::test;

struct ncclComm { // NOLINT(readability-identifier-naming): NVIDIA's name
  std::string id;
  int size = 0, own = 0;
  std::map<int, int> sent, received;
  /// The calls that have been made, and so have their connections.
  std::set<std::string> connected;
  /// Held by all of its queued work.
  std::shared_ptr<bool> aborted = std::make_shared<bool>(false);
};

namespace {

struct Message {
  int peer;
  char *data;
  size_t bytes;
  std::string call;
  /// For one that is received, unless it is only copied.
  std::optional<ncclDataType_t> sumAs;
  std::string file, content;
};

/// One launch. Each run works on a fresh copy.
struct Exchange {
  bool operator()() {
    if (*aborted)
      return true;
    if (!std::exchange(begun, true))
      begin();
    bool complete = true;
    for (Message &message : receives)
      complete &= !message.content.empty() || take(message);
    for (const Message &message : sends)
      complete &= access(message.file.c_str(), F_OK) != 0;
    if (complete)
      std::ranges::for_each(receives, deliver);
    return complete;
  }

  void begin() {
    auto fileOf = [&](int from, int to, int number) {
      return comm->id + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" +
             std::to_string(number);
    };
    for (Message &message : sends) {
      message.file = fileOf(comm->own, message.peer, comm->sent[message.peer]++);
      std::string draft = message.file + ".partial";
      (std::ofstream(draft) << message.call).write(message.data, message.bytes);
      std::rename(draft.c_str(), message.file.c_str());
    }
    for (Message &message : receives)
      message.file = fileOf(message.peer, comm->own, comm->received[message.peer]++);
  }

  static bool take(Message &message) {
    std::ifstream stream(message.file, std::ios::ate);
    if (!stream)
      return false;
    message.content.resize(stream.tellg());
    stream.seekg(0).read(message.content.data(), message.content.size());
    unlink(message.file.c_str());
    if (!message.content.starts_with(message.call)) {
      std::fprintf(stderr, "NCCL's members disagree: %s met %.40s\n", message.call.c_str(),
                   message.content.c_str());
      std::abort();
    }
    return true;
  }

  static void deliver(const Message &message) {
    std::string data = message.content.substr(message.call.size());
    bool isBf16 = message.sumAs == ncclBfloat16;
    if (!message.sumAs)
      data.copy(message.data, message.bytes);
    for (size_t index = 0; message.sumAs && index < data.size() / (isBf16 ? 2 : 4); ++index) {
      if (message.sumAs == ncclInt32)
        reinterpret_cast<int *>(message.data)[index] += reinterpret_cast<int *>(data.data())[index];
      else
        writeElement(message.data, index, isBf16,
                     readElement(message.data, index, isBf16) +
                         readElement(data.data(), index, isBf16));
    }
  }

  ncclComm *comm = nullptr;
  cudaStream_t stream = nullptr;
  std::shared_ptr<bool> aborted;
  std::vector<Message> sends, receives;
  bool begun = false;
};

int groupDepth = 0;
Exchange group;
bool groupAborts = false;

size_t bytesOf(size_t count, ncclDataType_t type) {
  return count * (type == ncclUint8 ? 1 : type == ncclBfloat16 ? 2 : 4);
}

ncclResult_t add(std::vector<Message> &list, ncclComm *comm, cudaStream_t stream, Message message) {
  // A collective's algorithm, and so its connections, depend on its size. A send's do not.
  bool isSend = message.call == "a send";
  message.call += " of " + std::to_string(message.bytes) + " bytes.";
  std::string connection = (isSend ? "a send" : message.call) +
                           (&list == &group.sends ? " to " : " from ") +
                           std::to_string(message.peer);
  mock::gpu.connections += comm->connected.insert(connection).second;
  if (message.peer < 0 || message.peer >= comm->size ||
      !mock::isOnDevice(message.data, message.bytes))
    return ncclInvalidArgument;
  if (mock::isCapturing(stream) ||
      (isSend && std::ranges::count(list, message.peer, &Message::peer) > 0) ||
      (group.comm && (group.comm != comm || group.stream != stream)))
    return ncclInvalidUsage;
  group.comm = comm, group.stream = stream, group.aborted = comm->aborted;
  list.push_back(std::move(message));
  return groupDepth > 0 ? ncclSuccess : (ncclGroupStart(), ncclGroupEnd());
}

/// Sends member i the bytes at `source + i * sourceStep`, and puts its own at `target + i *
/// targetStep`, or sums them there.
ncclResult_t exchangeWithAll(const char *call, const void *source, size_t sourceStep, void *target,
                             size_t targetStep, size_t bytes, std::optional<ncclDataType_t> sumAs,
                             ncclComm *comm, cudaStream_t stream) {
  ncclGroupStart();
  ncclResult_t worst = ncclSuccess;
  for (int peer = 0; peer < comm->size; ++peer) {
    char *from = static_cast<char *>(const_cast<void *>(source)) + peer * sourceStep;
    char *to = static_cast<char *>(target) + peer * targetStep;
    worst = std::max({worst, add(group.sends, comm, stream, {peer, from, bytes, call}),
                      add(group.receives, comm, stream,
                          {peer, to, bytes, call, peer == 0 ? std::nullopt : sumAs})});
  }
  return std::max(worst, ncclGroupEnd());
}

} // namespace

const char *ncclGetErrorString(ncclResult_t) { return "mock failure"; }
const char *ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) {
  *error = mock::linksAreBroken ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  std::snprintf(id->internal, sizeof id->internal, "%s/lfc-mock-nccl-%d-%x", P_tmpdir, getpid(),
                std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int own) {
  if (!mock::hasContext() || !mock::gpu.communicatorsFit)
    return ncclUnhandledCudaError;
  *comm = mock::create(ncclComm{id.internal, size, own});
  Exchange greeting = {.comm = *comm, .aborted = (*comm)->aborted};
  for (int peer = 0; peer < size; ++peer)
    greeting.sends.push_back({peer, id.internal, 0, "one of " + std::to_string(size) + "."});
  greeting.receives = greeting.sends;
  mock::noteBlocking();
  while (!greeting())
    usleep(500);
  return ncclSuccess;
}

/// It frees memory, and so waits for the kernels of all communicators that its group leaves alone.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  ncclGroupStart();
  *comm->aborted = groupAborts = true;
  mock::destroy(comm);
  return ncclGroupEnd();
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm->aborted.use_count() > 1) {
    std::fputs("an NCCL communicator is destroyed before its graphs or its work\n", stderr);
    std::abort();
  }
  return mock::destroy(comm), ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ++groupDepth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (--groupDepth > 0)
    return ncclSuccess;
  mock::noteBlocking();
  if (cudaStream_t stream = group.stream)
    mock::communicate(stream, std::exchange(group, {}));
  if (std::exchange(groupAborts, false))
    mock::finishAll();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add(group.sends, comm, stream,
             {peer, static_cast<char *>(const_cast<void *>(data)), bytesOf(count, type), "a send"});
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(group.receives, comm, stream,
             {peer, static_cast<char *>(data), bytesOf(count, type), "a send"});
}

ncclResult_t ncclAllGather(const void *source, void *target, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytesOf(count, type);
  return exchangeWithAll("an all-gather", source, 0, target, bytes, bytes, {}, comm, stream);
}

ncclResult_t ncclAllReduce(const void *source, void *target, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum)
    return ncclInvalidArgument;
  return exchangeWithAll("an all-reduce", source, 0, target, 0, bytesOf(count, type), type, comm,
                         stream);
}

ncclResult_t ncclReduceScatter(const void *source, void *target, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum)
    return ncclInvalidArgument;
  size_t bytes = bytesOf(count, type);
  return exchangeWithAll("a reduce-scatter", source, bytes, target, 0, bytes, type, comm, stream);
}
