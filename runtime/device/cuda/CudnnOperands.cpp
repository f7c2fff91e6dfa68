#include "runtime/device/cuda/CudnnOperands.h"

#include "runtime/artifact/Workspace.h"
#include "runtime/device/cuda/CudnnKernels.h"
#include "runtime/support/Error.h"

#include <utility>

asm(".pushsection .rodata\n.balign 64\nlfcCudnnKernels:\n.incbin \"" LFC_CUDNN_KERNELS
    "\"\n.popsection");
extern "C" const std::byte lfcCudnnKernels[];

namespace lfc::runtime::gpu {
namespace {

using Diagonal = CudnnProblem::Diagonal;

int64_t roundUp(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

/// What cuDNN's kernels and ours assume without checking.
void checkView(const schema::View &view, bool isLse) {
  bool fits = alignmentOf(view) >= 16;
  for (int axis = 0; axis < 3 && !isLse; ++axis)
    fits = fits && view.strides()->Get(axis) % 8 == 0 && view.type() == schema::ElementType::BF16;
  if (!fits || (!isLse && view.shape()->Get(3) % 8 != 0))
    throw InputError("cuDNN's attention needs bf16 vectors that start at multiples of 16 bytes, "
                     "which the tensor at offset {} does not have; compile the artifact again",
                     view.offset());
}

CudnnProblem::Tensor tensorOf(const schema::View &view, bool isLse) {
  auto reorder = [&](const flatbuffers::Vector<int64_t> &values) -> std::array<int64_t, 4> {
    if (isLse)
      return {values[0], values[1], values[2], 1};
    return {values[0], values[2], values[1], values[3]};
  };
  return {reorder(*view.shape()), reorder(*view.strides())};
}

} // namespace

class CudnnOperands::Staging {
public:
  Staging(CudnnOperands &owner, const schema::Attention &forward,
          const schema::AttentionGrad *gradient)
      : owner(owner), forward(forward), workspace(gpu.workspace(forward.workspace())) {
    int64_t port = Port::Q;
    for (const schema::View *view :
         {forward.q(), forward.k(), forward.v(), forward.out(), forward.lse()})
      addView(port++, *view);
    if (gradient)
      for (const schema::View *view :
           {gradient->d_out(), gradient->dq(), gradient->dk(), gradient->dv()})
        addView(port++, *view);
    problem.isBackward = gradient != nullptr;
    problem.deterministic = owner.deterministic;
    problem.scale = forward.scale();
    problem.softcap = forward.softcap();
    problem.diagonal = forward.causal() ? Diagonal::TopLeft : Diagonal::None;
  }

  StagedPass stage() {
    if (!forward.cached() && forward.origin() && std::cmp_greater(forward.whole_length(), length))
      throw InputError("cuDNN's attention cannot place a block of {} tokens in a sequence of {}; "
                       "compile the artifact again",
                       length, forward.whole_length());
    if (forward.dropout() != 0)
      addDropout();
    if (forward.alibi())
      addSlopes();
    schema::Packing packing = call().packing(gpu.info.binding().list("attention.ragged"));
    if (packing == schema::Packing::Ragged) {
      makeRagged();
    } else {
      narrowWindow(forward.window());
      if (packing == schema::Packing::Masked)
        addMask();
      else if (forward.cached())
        addCacheLengths();
      staged.calls = {addresses};
    }
    staged.workspace = static_cast<std::byte *>(workspace.data) + usedBytes;
    problem.workspaceBytes = workspace.bytes - usedBytes;
    return std::move(staged);
  }

private:
  void addView(int64_t port, const schema::View &view) {
    checkView(view, port == Port::Lse);
    problem.tensors[port] = tensorOf(view, port == Port::Lse);
    addresses[port] = gpu.at(view.offset());
  }

  schema::AttentionCall call() const {
    auto size = [&](int64_t port, int axis) -> uint64_t {
      return problem.tensors.at(port).sizes[axis];
    };
    return {size(Port::Q, 0),       size(Port::Q, 2),           size(Port::Q, 1),
            size(Port::V, 1),       size(Port::Q, 3),           size(Port::V, 3),
            forward.causal(),       forward.spans() != nullptr, forward.cached(),
            forward.dropout() != 0, owner.deterministic};
  }

  const int32_t *wordsOf(const schema::Range *range) const {
    return range ? static_cast<const int32_t *>(gpu.at(range->offset())) : nullptr;
  }

  HeadVectors vectorsOf(int64_t port) const {
    const auto &[sizes, strides] = problem.tensors.at(port);
    return {static_cast<uint16_t *>(addresses.at(port)),
            sizes[2],
            sizes[1],
            sizes[3],
            strides[0],
            strides[2],
            strides[1]};
  }

  /// The workspace's next array.
  template <typename Element>
  Element *take(int64_t count) {
    uint64_t start = usedBytes;
    usedBytes += roundUp(count * static_cast<int64_t>(sizeof(Element)), 256);
    if (usedBytes > workspace.bytes)
      throw InputError("attention needs at least {} bytes of workspace, and the artifact has {}; "
                       "compile it again",
                       usedBytes, workspace.bytes);
    return reinterpret_cast<Element *>(static_cast<std::byte *>(workspace.data) + start);
  }

  /// With a thread for each of `items`, as far as the GPU runs so many at once.
  template <typename Kernel>
  Enqueue prepareLaunch(Kernel kernel, int64_t items = 1) {
    const Driver &driver = gpu.driver;
    if (!owner.kernels) {
      Module loaded = nullptr;
      if (Status result = driver.loadModule(&loaded, lfcCudnnKernels))
        throw InputError("the driver cannot load the kernels that prepare cuDNN's attention: {}; "
                         "update it to match the CUDA toolkit that built this program",
                         driver.describe(result));
      owner.kernels = {loaded, driver.unloadModule};
    }
    Function function = nullptr;
    driver.check(driver.findKernel(&function, owner.kernels.get(), Kernel::name),
                 fmt::format("find the kernel {}", Kernel::name));
    auto blocks =
        static_cast<unsigned>(std::min((items + cudnnKernelThreads - 1) / cudnnKernelThreads,
                                       int64_t{8} * gpu.info.multiprocessors));
    return [&driver, stream = gpu.stream(), function, blocks, kernel]() mutable {
      void *argument = &kernel;
      driver.check(driver.launch(function, blocks, 1, 1, cudnnKernelThreads, 1, 1, 0, stream,
                                 &argument, nullptr),
                   fmt::format("launch {}", Kernel::name));
    };
  }

  /// 0 is no window, and one that holds all keys hides none.
  void narrowWindow(uint64_t window) {
    int64_t most = problem.window != 0 ? problem.window : problem.tensors.at(Port::K).sizes[2];
    if (window != 0 && std::cmp_less(window, most))
      problem.window = static_cast<int64_t>(window);
  }

  void addDropout() {
    problem.dropout = forward.dropout();
    // `library_seed` and `library_offset` end a RandomState.
    uint64_t end = forward.random()->offset() + sizeof(schema::RandomState);
    addresses[Port::Seed] = gpu.at(end - 2 * sizeof(uint64_t));
    addresses[Port::Offset] = gpu.at(end - sizeof(uint64_t));
  }

  void addSlopes() {
    uint64_t wholeHeads = forward.origin() ? forward.whole_heads() : heads;
    FindSlopes kernel{wordsOf(forward.origin()), heads,
                      static_cast<int64_t>(std::bit_floor(wholeHeads)), take<float>(heads)};
    staged.before.push_back(prepareLaunch(kernel));
    problem.alibi = true;
    addresses[Port::Slopes] = kernel.slopes;
  }

  void addCacheLengths() {
    MeasureCache kernel{wordsOf(forward.origin()),
                        batch,
                        problem.tensors.at(Port::K).sizes[2],
                        take<int32_t>(batch),
                        take<int32_t>(batch),
                        vectorsOf(Port::Out)};
    staged.before.push_back(
        prepareLaunch(kernel, std::max(batch, (length - 1) * kernel.out.octetsPerToken())));
    addresses[Port::QueryLengths] = kernel.queryLengths;
    addresses[Port::KeyLengths] = kernel.keyLengths;
    problem.hasLengths = true;
    // A lone query sees all its keys, and only a graph with no diagonal gets the decoding kernels.
    problem.diagonal = length == 1 && problem.window == 0 ? Diagonal::None : Diagonal::BottomRight;
  }

  void addMask() {
    int64_t stride = roundUp(length, 8), octets = batch * length * stride / 8;
    MaskSamples kernel{wordsOf(forward.spans()), forward.span_words(), batch * length, stride / 8,
                       take<Octet>(octets)};
    staged.before.push_back(prepareLaunch(kernel, octets));
    addresses[Port::Bias] = kernel.bias;
    problem.tensors[Port::Bias] = {{batch, 1, length, length},
                                   {length * stride, length * stride, stride, 1}};
    // cuDNN skips no tile for a bias, but does for a window, and no sample reaches beyond this one.
    if (forward.causal())
      narrowWindow(forward.longest());
  }

  Room findRoom() const {
    PlanKey key = {problem.isBackward, workspace.bytes};
    for (const auto &[port, tensor] : problem.tensors)
      if (port != Port::Lse)
        key.insert(key.end(),
                   {static_cast<uint64_t>(tensor.sizes[1]), static_cast<uint64_t>(tensor.sizes[3]),
                    static_cast<uint64_t>(tensor.strides[2])});
    Room &room = owner.rooms[key];
    return room = {std::max(room.tokens, batch * length), std::max(room.length, length)};
  }

  /// The frontend sizes its sums of ragged gradients by their strides, which is four times too much
  /// for slices of one tensor, and assumes that no gap lies between sequences. And cuDNN 9.19
  /// gives a wrong dq unless q has its strides.
  void makeDense(int64_t port, int64_t tokens) {
    HeadVectors own = vectorsOf(port);
    int64_t width = own.heads * own.size, octets = batch * length * width / 8;
    if (own.headStride == own.size && own.tokenStride == width &&
        (batch == 1 || own.batchStride == length * width))
      return;
    addresses[port] = take<Octet>(tokens * width / 8);
    problem.tensors.at(port).strides = {length * width, own.size, width, 1};
    if (port < Port::Dq)
      staged.before.push_back(prepareLaunch(CopyVectors{own, vectorsOf(port), octets}, octets));
    else
      staged.after.push_back(prepareLaunch(CopyVectors{vectorsOf(port), own, octets}, octets));
  }

  void makeRagged() {
    auto atMost = [](int64_t most, uint64_t bound) {
      return bound != 0 && std::cmp_less(bound, most) ? static_cast<int64_t>(bound) : most;
    };
    Room room = findRoom();
    // cuDNN takes no graph with one query and one key.
    int64_t longest = std::max<int64_t>(atMost(room.length, forward.longest()), 2);
    int64_t samples = atMost(room.tokens, forward.segments());
    int64_t perCall = atMost(samples, schema::slotsPerCall), slots = roundUp(samples, perCall);
    problem.raggedTokens = room.tokens;
    problem.hasLengths = true;
    problem.tensors.at(Port::Lse).strides = {length * heads, 1, heads, 1};
    if (problem.isBackward)
      for (int64_t port : {Port::Q, Port::Dq, Port::Dk, Port::Dv})
        makeDense(port, room.tokens);

    ListSamples kernel{wordsOf(forward.spans()),
                       forward.span_words(),
                       batch,
                       length,
                       slots,
                       longest,
                       take<int32_t>(cudnnKernelThreads),
                       take<int32_t>(slots + 1),
                       take<int32_t>(slots)};
    staged.calls.assign(slots / perCall, addresses);
    auto giveEachCall = [&](int64_t port, auto *array) {
      for (PortAddresses &call : staged.calls)
        call[port] = std::exchange(array, array + perCall);
    };
    giveEachCall(Port::QueryLengths, kernel.lengths);
    giveEachCall(Port::KeyLengths, kernel.lengths);
    for (auto &[port, tensor] : problem.tensors) {
      auto *starts = take<int64_t>(slots + 1);
      kernel.tensors[kernel.tensorCount++] = {tensor.strides[0], tensor.strides[2], starts};
      giveEachCall(Port::Starts + port, starts);
      tensor.sizes[0] = perCall;
      tensor.sizes[2] = longest;
      tensor.strides[0] = longest * tensor.strides[2];
    }
    staged.before.push_back(prepareLaunch(kernel));
    narrowWindow(forward.window());
  }

  CudnnOperands &owner;
  const Gpu &gpu = owner.gpu;
  const schema::Attention &forward;
  const int64_t batch = forward.q()->shape()->Get(0), length = forward.q()->shape()->Get(1),
                heads = forward.q()->shape()->Get(2);
  Gpu::Workspace workspace;
  uint64_t usedBytes = 0;
  StagedPass staged;
  CudnnProblem &problem = staged.problem;
  PortAddresses addresses;
};

StagedPass CudnnOperands::stage(const schema::Attention &forward,
                                const schema::AttentionGrad *gradient) {
  return Staging(*this, forward, gradient).stage();
}

} // namespace lfc::runtime::gpu
