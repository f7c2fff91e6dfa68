#include "models/families/Families.h"

namespace lfc::models {

std::span<const Family> families() {
  using enum Family::Reference;
  static constexpr auto all = std::to_array<Family>({
      {"baichuan", buildBaichuan, Published, "Baichuan 1 and 2: RoPE or ALiBi; a normalised head"},
      {"bloom", buildBloom, Transformers, "BLOOM: ALiBi"},
      {"chatglm", buildChatGlm, Published, "ChatGLM2, ChatGLM3 and GLM-4, as first published"},
      {"deepseek_v2", buildDeepseekV2, Transformers, "Experts, latent attention"},
      {"deepseek_v3", buildDeepseekV3, Transformers,
       "Experts, latent attention, two-token prediction"},
      {"ernie4_5", buildErnie, Transformers, "ERNIE 4.5, dense"},
      {"ernie4_5_moe", buildErnieMoe, Transformers, "Experts, two-token prediction"},
      {"gemma", buildGemma, Transformers, "Gemma 1"},
      {"gemma2", buildGemma2, Transformers, "Soft caps; every other layer slides"},
      {"glm", buildGlm, Transformers, "GLM-4: partial RoPE"},
      {"glm4", buildGlm4, Transformers, "GLM-4-0414: norms after each block too"},
      {"gpt2", buildGpt2, Transformers, "Learned positions"},
      {"gpt2_moe", buildGpt2Moe, Published, "GPT-2 with experts"},
      {"grok-1", buildGrok, Published, "Experts with GELU, a soft cap"},
      {"hunyuan", buildHunyuan, Published, "Hunyuan-Large and A13B, as first published: experts"},
      {"hunyuan_v1_moe", buildHunyuanMoe, Transformers, "Hunyuan-A13B: experts"},
      {"internlm2", buildInternLm2, Published, "InternLM2 and 2.5"},
      {"internlm3", buildInternLm3, Published, "InternLM3"},
      {"llama", buildLlama, Transformers, "Llama 1 to 3, SmolLM, Yi and their like"},
      {"mamba2", buildMamba2, Transformers, "Mamba-2, Codestral Mamba: a scan, and no attention"},
      {"minicpm", buildMiniCpm, Published, "Scaled embeddings, blocks and logits"},
      {"minicpm3", buildMiniCpm3, Transformers, "The same, with latent attention"},
      {"mistral", buildMistral, Transformers, "A sliding window"},
      {"mixtral", buildMixtral, Transformers, "Experts"},
      {"paddleocr_vl", buildPaddleOcr, Transformers, "PaddleOCR-VL: images and text"},
      {"phi3", buildPhi3, Transformers, "Phi-3, 3.5 and 4: LongRoPE, partial RoPE"},
      {"phimoe", buildPhimoe, Transformers, "Phi-3.5-MoE: experts, chosen by SparseMixer"},
      {"qwen2", buildQwen2, Transformers, "Qwen1.5 to 2.5"},
      {"qwen2_moe", buildQwen2Moe, Transformers, "Experts, and a gated shared one"},
      {"qwen3", buildQwen3, Transformers, "Norms over queries and keys"},
      {"qwen3_moe", buildQwen3Moe, Transformers, "The same, with experts"},
  });
  return all;
}

} // namespace lfc::models
