// libcuda's streams, events and graphs. Work forms a graph of dependencies, and nothing but those
// orders it.

#include "test/device/mock/MockGpu.h"

#include <cuda.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <utility>

using namespace lfc::test::mock;

namespace {

struct Node;
using Nodes = std::vector<std::shared_ptr<Node>>;

struct Node {
  std::function<bool()> attempt;
  bool communicates = false;
  Nodes after;
  bool done = false;
};

std::list<std::shared_ptr<Node>> pending;

bool areDone(const Nodes &nodes) {
  return std::ranges::all_of(nodes, [](const auto &node) { return node->done; });
}

bool finishOne(bool communicates) {
  auto finished = std::ranges::find_if(pending, [&](const auto &node) {
    return node->communicates == communicates && areDone(node->after) && node->attempt();
  });
  if (finished == pending.end())
    return false;
  **finished = {.done = true};
  pending.erase(finished);
  return true;
}

CUresult finish(const Nodes &nodes) {
  using namespace std::chrono_literals;
  gpu.waits += !areDone(nodes);
  if (!areDone(nodes))
    noteBlocking();
  for (auto deadline = std::chrono::steady_clock::now() + 2min; !areDone(nodes);) {
    if (finishOne(gpu.communicatesFirst) || finishOne(!gpu.communicatesFirst))
      continue;
    if (std::chrono::steady_clock::now() > deadline) {
      std::fputs("the mock GPU is deadlocked\n", stderr);
      std::abort();
    }
    std::this_thread::sleep_for(200us);
  }
  return gpu.hasFaulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

} // namespace

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names
struct CUgraph_st {
  Nodes nodes;
  /// Those that are capturing, with what each had before. The first began it.
  std::vector<std::pair<CUstream, Nodes>> streams;
};
struct CUgraphExec_st {
  Nodes nodes;
};
/// Both hold what later work must follow, and the capture that it is part of.
struct CUstream_st {
  Nodes last;
  CUgraph capture = nullptr;
};
struct CUevent_st {
  Nodes last;
  CUgraph capture = nullptr;
  /// Null unless it keeps the time.
  std::shared_ptr<double> time;
};
// NOLINTEND(readability-identifier-naming)

static void joinCapture(CUstream stream, CUgraph graph) {
  graph->streams.emplace_back(stream, std::exchange(stream->last, {}));
  stream->capture = graph;
}

static void append(CUstream stream, std::function<bool()> attempt, bool communicates) {
  auto node = std::make_shared<Node>(Node{std::move(attempt), communicates, stream->last});
  stream->last = {node};
  stream->capture ? stream->capture->nodes.push_back(node) : pending.push_back(node);
}

namespace lfc::test::mock {

bool isCapturing(CUstream stream) { return stream->capture != nullptr; }

void queue(CUstream stream, std::function<void()> work) {
  append(stream, [work = std::move(work)] { return work(), true; }, false);
}

void launch(CUstream stream, std::function<void()> kernel) {
  gpu.eagerLaunches += !stream->capture;
  queue(stream, [kernel = std::move(kernel)] { gpu.tamper ? gpu.tamper(kernel) : kernel(); });
}

void communicate(CUstream stream, std::function<bool()> attempt) {
  append(stream, std::move(attempt), true);
}

void finishAll() { finish({pending.begin(), pending.end()}); }

} // namespace lfc::test::mock

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0, *greatest = -5;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned, int) {
  if (!hasContext())
    return CUDA_ERROR_INVALID_CONTEXT;
  *stream = create<CUstream_st>();
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return destroy(stream), CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream stream) {
  return stream->capture ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : finish(stream->last);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  if (event->capture && !stream->capture)
    joinCapture(stream, event->capture);
  if (event->capture != stream->capture)
    return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  std::erase_if(stream->last, [](const auto &node) { return node->done; });
  stream->last.insert(stream->last.end(), event->last.begin(), event->last.end());
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  *event = create<CUevent_st>();
  if ((flags & CU_EVENT_DISABLE_TIMING) == 0)
    (*event)->time = std::make_shared<double>();
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) { return destroy(event), CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  if (event->time)
    queue(stream, [time = event->time] { *time = gpu.clock; });
  *event = {stream->last, stream->capture, event->time};
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  if (!start->time || !end->time)
    return CUDA_ERROR_INVALID_HANDLE;
  *milliseconds = 1e3 * (*end->time - *start->time);
  return areDone(start->last) && areDone(end->last) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  return event->capture ? CUDA_ERROR_CAPTURED_EVENT : finish(event->last);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  joinCapture(stream, create<CUgraph_st>());
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *result) {
  CUgraph graph = stream->capture;
  std::set<std::shared_ptr<Node>> joined(stream->last.begin(), stream->last.end());
  for (auto node = graph->nodes.rbegin(); node != graph->nodes.rend(); ++node)
    if (joined.contains(*node))
      joined.insert((*node)->after.begin(), (*node)->after.end());
  for (auto &[member, before] : graph->streams)
    *member = {before};
  if (joined.size() != graph->nodes.size())
    return destroy(graph), CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
  *result = graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph), CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return destroy(graph), CUDA_SUCCESS; }
CUresult cuGraphUpload(CUgraphExec, CUstream) { return CUDA_SUCCESS; }

CUresult cuGraphInstantiateWithFlags(CUgraphExec *instance, CUgraph graph, unsigned long long) {
  *instance = create(CUgraphExec_st{graph->nodes});
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  ++gpu.graphLaunches;
  std::map<std::shared_ptr<Node>, std::shared_ptr<Node>> copies;
  Nodes before = stream->last;
  if (!graph->nodes.empty())
    stream->last.clear();
  for (const auto &node : graph->nodes) {
    auto copy = std::make_shared<Node>(Node{node->attempt, node->communicates, before});
    for (const auto &earlier : node->after)
      copy->after.push_back(copies.at(earlier));
    copies[node] = copy;
    pending.push_back(copy);
    stream->last.push_back(copy);
  }
  return CUDA_SUCCESS;
}
