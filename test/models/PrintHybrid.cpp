// Prints a hybrid model with a mixer that lfc does not have, for test/lit/models/new-mixer.test.

#include "models/families/Common.h"
#include "models/objectives/Objectives.h"

using namespace lfc;
using namespace lfc::models;

namespace {

/// LFM2's gated short convolution: out_proj(C x conv(B x x)), with B, C and x from in_proj.
class ShortConvolution : public Block {
public:
  explicit ShortConvolution(const LayerStack &stack)
      : Block(stack, ".conv"), kernelSize(stack.config.integer("conv_L_cache", 3, 1, 16)) {}

  Tensor forward(const std::string &name, Tensor x, int64_t /*layer*/) override {
    const Axis channels{"heads", stack.hidden};
    auto parts = linear(b, name + ".in_proj", x, "hidden", {channels.name, 3 * channels.size},
                        {stack.stddev})
                     .splitEvenly(2, 3);
    b.setName(name + ".conv");
    Tensor kernel =
        b.weight(name + ".conv.weight", {channels, {"scalar", 1}, {"kernel_size", kernelSize}},
                 {.stddev = stack.stddev});
    Tensor gated = parts[0] * parts[2];
    Tensor mixed = b(graph::ConvolutionOp::create(b, x.getType(), gated, kernel, b.positions()));
    return linear(b, name + ".out_proj", parts[1] * mixed, channels.name, {"hidden", stack.hidden},
                  {stack.stddev});
  }

private:
  int64_t kernelSize;
};

ModelOutput buildHybrid(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config, {.hidden = 32, .depth = 4});
  ShortConvolution convolution(stack);
  Attention attention(stack, {.heads = 4, .kvHeads = 2});
  Mlp mlp(stack, {.width = 48});
  Experts experts(mlp, "num_experts", 4, "num_experts_per_tok", 2);
  stack.layers = {
      {&convolution, &mlp}, {&attention, &experts}, {.mixer = &convolution}, {.feedForward = &mlp}};
  return buildDecoder(stack, {.vocabulary = 100});
}

} // namespace

int main() try {
  mlir::MLIRContext context;
  context.loadDialect<graph::GraphDialect>();
  mlir::OwningOpRef<mlir::ModuleOp> module =
      mlir::ModuleOp::create(mlir::UnknownLoc::get(&context));
  Config config(nlohmann::json::object());
  for (auto mode : {ModelBuilder::Mode::Train, ModelBuilder::Mode::Evaluate}) {
    ModelBuilder b(*module, {.batchSize = 2, .length = 16, .sequence = 16}, mode, {}, {});
    addNextTokenLoss(b, buildHybrid(b, config), nullptr);
  }
  module->print(llvm::outs(), mlir::OpPrintingFlags().enableDebugInfo());
} catch (const std::exception &error) {
  llvm::errs() << error.what() << "\n";
  return 1;
}
