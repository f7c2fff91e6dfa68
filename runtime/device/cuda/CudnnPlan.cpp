// The one file that includes cudnn_frontend.h, which is slow to compile.

#include "runtime/device/cuda/CudnnPlan.h"

#include "runtime/support/Error.h"

#include <cudnn_frontend.h>

#include <span>
#include <utility>

/// Where the frontend looks for cuDNN's functions.
void *cudnn_frontend::cudnn_dlhandle = nullptr; // NOLINT(readability-identifier-naming)

namespace lfc::runtime::gpu {

PlanKey CudnnProblem::kind() const {
  const Tensor &q = tensors.at(Port::Q), &v = tensors.at(Port::V);
  PlanKey kind = {std::bit_cast<uint32_t>(scale),
                  std::bit_cast<uint32_t>(softcap),
                  std::bit_cast<uint32_t>(dropout),
                  alibi,
                  hasLengths,
                  raggedTokens != 0,
                  tensors.contains(Port::Bias),
                  static_cast<uint64_t>(diagonal)};
  for (int64_t size : {q.sizes[1], q.sizes[3], v.sizes[1], v.sizes[3], window})
    kind.push_back(size);
  return kind;
}

PlanKey CudnnProblem::key() const {
  PlanKey key = kind();
  key.insert(key.end(),
             {isBackward, deterministic, static_cast<uint64_t>(raggedTokens), workspaceBytes});
  for (const auto &[port, tensor] : tensors) {
    key.insert(key.end(), tensor.sizes.begin(), tensor.sizes.end());
    key.insert(key.end(), tensor.strides.begin(), tensor.strides.end());
  }
  return key;
}

namespace {

namespace frontend = cudnn_frontend;
namespace modifiers = frontend::graph::attn::score_modifiers;
using frontend::DataType_t;
using frontend::PointwiseMode_t;
using frontend::graph::Pointwise_attributes;
using frontend::graph::Tensor_attributes;
using Diagonal = CudnnProblem::Diagonal;
using Node = std::shared_ptr<Tensor_attributes>;
using Subgraph = std::shared_ptr<frontend::graph::Graph>;

void require(frontend::error_t error) {
  if (error.is_bad())
    throw std::runtime_error(error.get_message());
}

Pointwise_attributes operation(PointwiseMode_t mode, DataType_t type = DataType_t::FLOAT) {
  return Pointwise_attributes().set_mode(mode).set_compute_data_type(type);
}

class FrontendPlan final : public CudnnPlan, frontend::graph::Graph {
public:
  /// `kernels` may be null.
  FrontendPlan(cudnnHandle_t handle, CudnnProblem given,
               const std::shared_ptr<frontend::KernelCache> &kernels)
      : handle(handle), problem(std::move(given)) {
    if (kernels)
      set_dynamic_shape_enabled(true).set_kernel_cache(kernels);
    set_io_data_type(DataType_t::BFLOAT16)
        .set_intermediate_data_type(DataType_t::FLOAT)
        .set_compute_data_type(DataType_t::FLOAT);
    if (problem.isBackward)
      addBackward();
    else
      addForward();
    require(validate());
    require(build_operation_graph(handle));
    require(create_execution_plans({frontend::HeurMode_t::A}));
    if (problem.deterministic)
      deselect_numeric_notes({frontend::NumericalNote_t::NONDETERMINISTIC});
  }

  int64_t engineCount() const override { return get_execution_plan_count(); }

  std::string build(int64_t engine) override {
    int64_t needed = 0;
    frontend::error_t error = build_plan_at_index(engine);
    if (error.is_good())
      error = get_workspace_size_plan_at_index(engine, needed);
    if (error.is_bad())
      return "its engine does not build: " + error.get_message();
    if (std::cmp_greater(needed, problem.workspaceBytes))
      return fmt::format("it needs {} bytes of workspace, and the artifact has {}", needed,
                         problem.workspaceBytes);
    return "";
  }

  /// Engines' numbers change between versions. A kernel's name is such as
  /// `cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16`.
  std::string familyOf(int64_t engine) const override {
    constexpr std::string_view lead = "_sdpa_";
    std::string plan = plans.execution_plans[engine]->getJsonRepresentation();
    size_t start = plan.find(std::string(lead) + "sm");
    if (start == std::string::npos)
      return "";
    start += lead.size();
    return plan.substr(start, plan.find('_', start) - start);
  }

  void run(int64_t engine, PortAddresses &addresses, void *workspace) const override {
    if (frontend::error_t error = execute_plan_at_index(handle, addresses, workspace, engine);
        error.is_bad())
      throw RunError("cuDNN could not run attention: {}", error.get_message());
  }

private:
  Node vector(int64_t port, int64_t count, DataType_t type) {
    return tensor(Tensor_attributes()
                      .set_uid(port)
                      .set_dim({count, 1, 1, 1})
                      .set_stride({1, 1, 1, 1})
                      .set_data_type(type));
  }

  Node describe(Node node, int64_t port) {
    const auto &[sizes, strides] = problem.tensors.at(port);
    node->set_uid(port)
        .set_dim({sizes.begin(), sizes.end()})
        .set_stride({strides.begin(), strides.end()})
        .set_data_type(port == Port::Lse ? DataType_t::FLOAT : DataType_t::BFLOAT16);
    if (problem.raggedTokens != 0)
      node->set_ragged_offset(vector(Port::Starts + port, sizes[0] + 1, DataType_t::INT64));
    return node;
  }

  Node input(int64_t port) { return describe(tensor(Tensor_attributes()), port); }

  void bindOutputs(std::span<const Node> nodes, int64_t port) {
    for (const Node &node : nodes)
      describe(node, port++)->set_output(true);
  }

  void addForward() {
    auto attributes = attributesOf<frontend::graph::SDPA_attributes>().set_generate_stats(true);
    bindOutputs(sdpa(input(Port::Q), input(Port::K), input(Port::V), attributes), Port::Out);
  }

  void addBackward() {
    auto attributes = attributesOf<frontend::graph::SDPA_backward_attributes>();
    attributes.set_deterministic_algorithm(problem.deterministic);
    if (problem.raggedTokens != 0)
      attributes.set_max_total_seq_len_q(problem.raggedTokens)
          .set_max_total_seq_len_kv(problem.raggedTokens);
    if (problem.softcap != 0) // the cap's two factors cancel
      attributes.set_score_mod_bprop([this](const Subgraph &graph, const Node &gradient) {
        return graph->pointwise(gradient, beforeTanh, operation(PointwiseMode_t::TANH_BWD));
      });
    bindOutputs(sdpa_backward(input(Port::Q), input(Port::K), input(Port::V), input(Port::Out),
                              input(Port::DOut), input(Port::Lse), attributes),
                Port::Dq);
  }

  /// The settings that both directions share.
  template <typename Attributes>
  Attributes attributesOf() {
    const std::array<int64_t, 4> &sizes = problem.tensors.at(Port::Q).sizes;
    Attributes attributes;
    attributes.set_attn_scale(problem.scale);
    if (problem.hasLengths) {
      queryLengths = vector(Port::QueryLengths, sizes[0], DataType_t::INT32);
      keyLengths = vector(Port::KeyLengths, sizes[0], DataType_t::INT32);
      attributes.set_seq_len_q(queryLengths).set_seq_len_kv(keyLengths);
    }
    if (problem.tensors.contains(Port::Bias))
      attributes.set_bias(input(Port::Bias));
    if (problem.dropout != 0) {
      // These are read from the arena as the graph runs, so each replay draws a new mask.
      auto scalar = [&](int64_t port) {
        Node node = vector(port, 1, DataType_t::INT64);
        node->set_alignment(sizeof(int64_t));
        return node;
      };
      attributes.set_dropout(problem.dropout, scalar(Port::Seed), scalar(Port::Offset));
    }
    if (problem.alibi) {
      slopes = vector(Port::Slopes, 1, DataType_t::FLOAT);
      slopes->set_dim({1, sizes[1], 1, 1}).set_stride({sizes[1], 1, 1, 1});
    }
    if (problem.alibi || problem.softcap != 0) {
      attributes.set_score_mod(
          [this](const Subgraph &graph, const Node &scores) { return modify(graph, scores); });
      return attributes;
    }
    attributes.set_padding_mask(problem.hasLengths);
    if (problem.diagonal != Diagonal::None)
      attributes.set_diagonal_alignment(alignment()).set_diagonal_band_right_bound(0);
    if (problem.window != 0)
      attributes.set_diagonal_band_left_bound(static_cast<int>(problem.window));
    return attributes;
  }

  frontend::DiagonalAlignment_t alignment() const {
    return problem.diagonal == Diagonal::BottomRight ? frontend::DiagonalAlignment_t::BOTTOM_RIGHT
                                                     : frontend::DiagonalAlignment_t::TOP_LEFT;
  }

  /// A score modifier excludes the frontend's own masks, so it ends with the same operations.
  Node modify(const Subgraph &graph, Node scores) {
    auto times = [&](const Node &x, float factor) {
      return graph->pointwise(x, std::make_shared<Tensor_attributes>(factor),
                              operation(PointwiseMode_t::MUL));
    };
    if (problem.softcap != 0) {
      beforeTanh = times(scores, 1 / problem.softcap);
      scores = times(graph->pointwise(beforeTanh, operation(PointwiseMode_t::TANH_FWD)),
                     problem.softcap);
    }
    if (problem.alibi)
      scores = addAlibi(graph, scores);
    if (problem.hasLengths)
      scores = modifiers::padding_mask(graph, scores, keyLengths, queryLengths);
    if (problem.diagonal == Diagonal::None)
      return scores;
    return modifiers::sliding_window_mask(
        graph, scores, alignment(),
        problem.window != 0 ? std::optional(problem.window) : std::nullopt, 0,
        problem.tensors.at(Port::Q).sizes[2], problem.tensors.at(Port::K).sizes[2], queryLengths,
        keyLengths);
  }

  /// The frontend's own ALiBi takes no KV cache, and no slopes but those of a whole attention.
  Node addAlibi(const Subgraph &graph, const Node &scores) const {
    auto whole = [](Node node) {
      node->set_data_type(DataType_t::INT32);
      return node;
    };
    auto index = [&](int64_t axis) {
      return whole(graph->pointwise(
          scores, operation(PointwiseMode_t::GEN_INDEX, DataType_t::INT32).set_axis(axis)));
    };
    auto combine = [&](const Node &a, PointwiseMode_t mode, const Node &b) {
      return whole(graph->pointwise(a, b, operation(mode, DataType_t::INT32)));
    };
    Node query = index(2);
    if (problem.hasLengths && problem.raggedTokens == 0) // the queries are a cache's last tokens
      query = combine(combine(query, PointwiseMode_t::ADD, keyLengths), PointwiseMode_t::SUB,
                      queryLengths);
    Node loss = graph->pointwise(combine(index(3), PointwiseMode_t::SUB, query), slopes,
                                 operation(PointwiseMode_t::MUL));
    return graph->pointwise(scores, loss, operation(PointwiseMode_t::ADD));
  }

  cudnnHandle_t handle;
  CudnnProblem problem;
  Node queryLengths, keyLengths, slopes, beforeTanh;
};

class FrontendPlanner final : public CudnnPlanner {
public:
  explicit FrontendPlanner(cudnnHandle_t handle) : handle(handle) {}

  /// Under a bias each length has a plan. A kernel cache lets them share a forward kernel; cuDNN
  /// 9.19's backward engines refuse one.
  std::unique_ptr<CudnnPlan> plan(const CudnnProblem &problem) override {
    std::shared_ptr<frontend::KernelCache> kernels;
    if (problem.tensors.contains(Port::Bias) && !problem.isBackward)
      kernels = caches.try_emplace(problem.kind(), std::make_shared<frontend::KernelCache>())
                    .first->second;
    return std::make_unique<FrontendPlan>(handle, problem, kernels);
  }

private:
  cudnnHandle_t handle;
  std::map<PlanKey, std::shared_ptr<frontend::KernelCache>> caches;
};

} // namespace

std::unique_ptr<CudnnPlanner> openCudnnPlanner(void *library, cudnnContext *handle) {
  frontend::cudnn_dlhandle = library;
  return std::make_unique<FrontendPlanner>(handle);
}

} // namespace lfc::runtime::gpu
