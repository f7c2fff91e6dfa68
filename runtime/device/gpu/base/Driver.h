#pragma once

#include "runtime/device/gpu/base/Library.h"

#include <memory>
#include <string_view>

namespace lfc::runtime::gpu {

using Context = struct OpaqueContext *;
using Stream = struct OpaqueStream *;
using Event = struct OpaqueEvent *;
using Graph = struct OpaqueGraph *;
using GraphInstance = struct OpaqueGraphInstance *;
using Module = struct OpaqueModule *;
using Function = struct OpaqueFunction *;

/// A library's handle, which is given back by the function that comes with it.
template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

/// The functions of a driver in the manner of CUDA's, by their roles in a target description.
struct Driver {
  /// Throws InputError where there is none.
  explicit Driver(const Binding &binding) : library(binding, "driver") {}

  std::string describe(Status result) const;
  /// Throws RunError unless `result` is success. `action` completes "could not".
  void check(Status result, std::string_view action) const;

  /// Launches a one-dimensional kernel whose arguments are all pointers.
  Status launchWith(std::span<void *> pointers, Function kernel, unsigned blocks, unsigned threads,
                    unsigned sharedBytes, Stream stream) const;

  Library library;

  Call<unsigned> init = library.required("init");
  /// One of these two.
  Call<Status, const char **> errorText = library.optional("error_text");
  const char *(*errorName)(Status) = library.optional("error_name");

  Call<int *> deviceCount = library.required("device_count");
  Call<int *, int> device = library.required("device");
  Call<char *, int, int> deviceName = library.required("device_name");
  Call<int *, int, int> deviceAttribute = library.required("device_attribute");
  /// Either this, or the next four.
  Call<int> setDevice = library.optional("set_device");
  Call<Context *, int> retainContext = requiredIf(!setDevice, "retain_context");
  Call<Context> enterContext = requiredIf(!setDevice, "enter_context");
  Call<int> releaseContext = requiredIf(!setDevice, "release_context");
  Call<size_t *, int> deviceMemory = requiredIf(!setDevice, "device_memory");

  Call<size_t *, size_t *> freeMemory = library.required("free_memory");
  Call<void **, size_t> allocate = library.required("allocate");
  Call<void *> free = library.required("free");
  /// Those that take no flags ignore the last argument.
  Call<void **, size_t, unsigned> pin = library.required("pin");
  Call<void *> unpin = library.required("unpin");
  Call<void *, unsigned, size_t, Stream> fill = library.required("fill");
  using Copy = Call<void *, const void *, size_t, Stream>;
  Copy upload = library.required("upload");
  Copy download = library.required("download");
  Copy copy = library.required("copy");

  Call<int *, int *> priorityRange = library.required("priority_range");
  Call<Stream *, unsigned, int> createStream = library.required("create_stream");
  Call<Stream> destroyStream = library.required("destroy_stream");
  Call<Stream> finishStream = library.required("finish_stream");
  Call<Stream, Event, unsigned> streamWait = library.required("stream_wait");
  Call<Event *, unsigned> createEvent = library.required("create_event");
  Call<Event> destroyEvent = library.required("destroy_event");
  Call<Event, Stream> recordEvent = library.required("record_event");
  Call<Event> finishEvent = library.required("finish_event");
  Call<float *, Event, Event> elapsedTime = library.required("elapsed_time");

  Call<Module *, const void *> loadModule = library.required("load_module");
  Call<Module> unloadModule = library.required("unload_module");
  Call<Function *, Module, const char *> findKernel = library.required("find_kernel");
  Call<Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream,
       void **, void **>
      launch = library.required("launch");

  /// Lets a kernel have more dynamic shared memory than the default.
  Call<Function, int, int> setKernelAttribute = library.optional("set_kernel_attribute");
  /// The map, its type, its rank, the address, sizes, strides, the box, the steps within that, and
  /// how to interleave, swizzle, fetch into L2 and fill.
  Call<void *, int, uint32_t, void *, const uint64_t *, const uint64_t *, const uint32_t *,
       const uint32_t *, int, int, int, int>
      encodeTensorMap = library.optional("encode_tensor_map");

  /// Without graphs, each command is enqueued by itself.
  Call<Stream, int> beginCapture = library.optional("begin_capture");
  Call<Stream, Graph *> endCapture = requiredIf(beginCapture, "end_capture");
  Call<Graph> destroyGraph = requiredIf(beginCapture, "destroy_graph");
  Call<GraphInstance *, Graph, unsigned long long> instantiate =
      requiredIf(beginCapture, "instantiate");
  Call<GraphInstance, Stream> uploadGraph = library.optional("upload_graph");
  Call<GraphInstance, Stream> launchGraph = requiredIf(beginCapture, "launch_graph");
  Call<GraphInstance> destroyInstance = requiredIf(beginCapture, "destroy_instance");

private:
  Library::Symbol requiredIf(bool needed, std::string_view role) const {
    return needed ? library.required(role) : Library::Symbol{};
  }

  /// The marks in a launch's list of extras, where that is how arguments are passed.
  struct BufferMarks {
    intptr_t pointer, size, end;
  };
  std::optional<BufferMarks> marks =
      library.binding.lists("driver.arguments", "buffer")
          ? std::optional(BufferMarks{library.value("buffer_pointer"), library.value("buffer_size"),
                                      library.value("buffer_end")})
          : std::nullopt;
};

} // namespace lfc::runtime::gpu
