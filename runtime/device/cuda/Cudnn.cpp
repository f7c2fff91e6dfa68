#include "runtime/device/cuda/CudaLibraries.h"
#include "runtime/device/cuda/CudnnOperands.h"
#include "runtime/support/Error.h"

#include <cuda.h>
#include <cudnn.h>

#include <map>

namespace lfc::runtime::gpu {
namespace {

/// cuDNN compiles its engines with NVRTC, and each opens the next by name, which finds one in the
/// toolkit only if it is loaded already. A cuDNN from pip brings its own, so none is no error.
void loadNvrtc(const Binding &binding) {
  try {
    Library nvrtc(binding, fmt::format("libnvrtc.so.{}", CUDA_VERSION / 1000), "NVRTC");
    Call<int *, int *> readVersion = nvrtc.named("nvrtcVersion");
    if (int major = 0, minor = 0; readVersion(&major, &minor) == 0)
      std::ignore =
          Library(binding, fmt::format("libnvrtc-builtins.so.{}.{}", major, minor), "NVRTC");
  } catch (const Absent &) { // NOLINT(bugprone-empty-catch)
  }
}

/// With an older one, the frontend pads a backward pass by a copy from host memory that it then
/// frees, and a graph would replay that copy.
constexpr size_t oldestVersion = 91501;

std::string describeVersion(size_t version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

struct Api {
  const Binding &binding;
  /// The frontend asks the CUDA runtime about the GPU, and finds it only if it is loaded already
  /// or on the loader's path.
  Library runtime{binding, fmt::format("libcudart.so.{}", CUDA_VERSION / 1000),
                  fmt::format("the CUDA {} runtime", CUDA_VERSION / 1000)};
  Library library{binding, fmt::format("libcudnn.so.{}", CUDNN_MAJOR),
                  fmt::format("cuDNN {} or later", describeVersion(oldestVersion)),
                  describeVersion(oldestVersion)};
  LFC_IMPORT(cudnnCreate);
  LFC_IMPORT(cudnnDestroy);
  LFC_IMPORT(cudnnGetErrorString);
  LFC_IMPORT(cudnnGetVersion);
  LFC_IMPORT(cudnnSetStream);
};

/// Each may be compiled as it is built, which takes about a second.
constexpr int64_t mostEngines = 3;

struct Choice {
  std::unique_ptr<CudnnPlan> plan;
  /// The first engine, in the heuristics' order, that can be used; and the one that is run.
  int64_t first = 0, chosen = 0;
};

class CudnnLibrary final : public KernelLibrary {
public:
  CudnnLibrary(const Gpu &gpu, Tuner &tuner, bool deterministic)
      : gpu(gpu), tuner(tuner), operands(gpu, deterministic) {
    if (size_t version = api.cudnnGetVersion(); version < oldestVersion)
      throw InputError("cuDNN is version {}, but attention needs {} or later; update it, or "
                       "compile with precision=f32",
                       describeVersion(version), describeVersion(oldestVersion));
    loadNvrtc(api.binding);
    cudnnHandle_t created = nullptr;
    check(api.cudnnCreate(&created));
    handle = {created, api.cudnnDestroy};
    check(api.cudnnSetStream(created, reinterpret_cast<cudaStream_t>(gpu.stream())));
    planner = openCudnnPlanner(api.library.handle(), created);
  }

  Enqueue prepare(const schema::Command &call) override {
    const schema::AttentionGrad *gradient = call.operation_as_AttentionGrad();
    return preparePass(gradient ? *gradient->forward() : *call.operation_as_Attention(), gradient);
  }

private:
  void check(cudnnStatus_t status) const {
    if (status != CUDNN_STATUS_SUCCESS)
      throw RunError("cuDNN could not start: {}", api.cudnnGetErrorString(status));
  }

  Enqueue preparePass(const schema::Attention &forward, const schema::AttentionGrad *gradient) {
    StagedPass staged = operands.stage(forward, gradient);
    const CudnnProblem &problem = staged.problem;
    PlanKey key = problem.key();
    bool isNew = !choices.contains(key);
    if (isNew)
      choices.emplace(key, choose(problem, *forward.q()));
    Choice &choice = choices.at(key);
    Enqueue run = [&choice, staged]() mutable {
      for (const Enqueue &kernel : staged.before)
        kernel();
      for (PortAddresses &addresses : staged.calls)
        choice.plan->run(choice.chosen, addresses, staged.workspace);
      for (const Enqueue &kernel : staged.after)
        kernel();
    };
    // The tuner's numbers are no spans or lengths, so its timings would say nothing of those
    // passes.
    if (isNew && problem.dropout == 0 && !forward.spans() && !forward.cached()) {
      auto take = [&choice](size_t index) {
        choice.chosen = choice.first + static_cast<int64_t>(index);
        return index == 0 || choice.plan->build(choice.chosen).empty();
      };
      size_t count = std::min(mostEngines, choice.plan->engineCount() - choice.first);
      tuner.add(fmt::format("cuDNN {}", api.cudnnGetVersion()), key, {count, take, run});
    }
    return run;
  }

  Choice choose(const CudnnProblem &problem, const schema::View &queries) try {
    std::unique_ptr<CudnnPlan> plan = planner->plan(problem);
    std::string failure = "it offers no engine";
    for (int64_t engine = 0; engine < plan->engineCount(); ++engine) {
      std::string obstacle = plan->build(engine);
      if (obstacle.empty() && problem.dropout != 0)
        obstacle = joinFamily(problem, plan->familyOf(engine));
      if (obstacle.empty())
        return {std::move(plan), engine, engine};
      if (engine == 0 || obstacle.starts_with("it needs"))
        failure = obstacle;
    }
    throw std::runtime_error(failure);
  } catch (const std::runtime_error &error) {
    const flatbuffers::Vector<int64_t> &shape = *queries.shape();
    throw InputError("cuDNN {} cannot run the {} pass of attention over {} sequences of {} tokens "
                     "with {} heads of size {}: {}; update cuDNN, or compile with precision=f32{}",
                     api.cudnnGetVersion(), problem.isBackward ? "backward" : "forward", shape[0],
                     shape[1], shape[2], shape[3], error.what(),
                     problem.deterministic ? " or deterministic=false" : "");
  }

  /// Nothing promises that two families of kernels draw the same dropout mask from a seed. So the
  /// pass that is planned first settles the family. Returns why another cannot be used, or nothing.
  std::string joinFamily(const CudnnProblem &problem, const std::string &family) {
    const std::string &settled = families.try_emplace(problem.kind(), family).first->second;
    return settled == family
               ? ""
               : fmt::format("it needs a kernel of the family {}, whose dropout mask the other "
                             "pass has, and offers {}",
                             settled, family);
  }

  const Gpu &gpu;
  Tuner &tuner;
  Api api{gpu.info.binding()};
  Owned<cudnnHandle_t> handle;
  CudnnOperands operands;
  std::unique_ptr<CudnnPlanner> planner;
  std::map<PlanKey, Choice> choices;
  std::map<PlanKey, std::string> families;
};

} // namespace

std::unique_ptr<KernelLibrary> openCudnn(const Gpu &gpu, Tuner &tuner, bool deterministic) {
  return std::make_unique<CudnnLibrary>(gpu, tuner, deterministic);
}

} // namespace lfc::runtime::gpu
