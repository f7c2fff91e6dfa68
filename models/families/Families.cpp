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
      {"gemma3", buildGemma3, Transformers, "The text model of Gemma 3; its tower passes through"},
      {"gemma3_text", buildGemma3Text, Transformers, "Gemma 3: a RoPE for each type of layer"},
      {"glm", buildGlm, Transformers, "GLM-4: partial RoPE"},
      {"glm4", buildGlm4, Transformers, "GLM-4-0414: norms after each block too"},
      {"glm4_moe", buildGlm4Moe, Transformers, "GLM-4.5 to 4.7: experts"},
      {"glm4_moe_lite", buildGlm4MoeLite, Transformers, "GLM-4.7-Flash: experts, latent attention"},
      {"gpt2", buildGpt2, Transformers, "Learned positions"},
      {"gpt2_moe", buildGpt2Moe, Published, "GPT-2 with experts"},
      {"grok-1", buildGrok, Published, "Experts with GELU, a soft cap"},
      {"hunyuan", buildHunyuan, Published, "Hunyuan-Large and A13B, as first published: experts"},
      {"hunyuan_v1_moe", buildHunyuanMoe, Transformers, "Hunyuan-A13B: experts"},
      {"internlm2", buildInternLm2, Published, "InternLM2 and 2.5"},
      {"internlm3", buildInternLm3, Published, "InternLM3"},
      {"kimi_k2", buildDeepseekV3, Transformers, "Kimi K2, which is deepseek_v3"},
      {"lfm2", buildLfm2, Transformers, "Gated short convolutions among the attention"},
      {"llama", buildLlama, Transformers, "Llama 1 to 3, SmolLM, Yi and their like"},
      {"mamba2", buildMamba2, Transformers, "Mamba-2, Codestral Mamba: a scan, and no attention"},
      {"minicpm", buildMiniCpm, Published, "Scaled embeddings, blocks and logits"},
      {"minicpm3", buildMiniCpm3, Transformers, "The same, with latent attention"},
      {"minimax_m2", buildMiniMaxM2, Transformers, "Experts; norms across heads"},
      {"ministral3", buildMinistral3, Transformers, "Queries scaled by their position"},
      {"mistral", buildMistral, Transformers, "A sliding window"},
      {"mistral3", buildMistral3, Transformers,
       "The text model of Mistral 3 and Devstral; its tower passes through"},
      {"mixtral", buildMixtral, Transformers, "Experts"},
      {"nemotron_h", buildNemotronH, Transformers,
       "Nemotron-H and 3: Mamba-2, attention and experts"},
      {"olmo2", buildOlmo2, Transformers, "Norms after blocks, and across heads"},
      {"olmo3", buildOlmo3, Transformers, "The same; three layers in four slide"},
      {"paddleocr_vl", buildPaddleOcr, Transformers, "PaddleOCR-VL: images and text", true},
      {"phi3", buildPhi3, Transformers, "Phi-3, 3.5 and 4: LongRoPE, partial RoPE"},
      {"phimoe", buildPhimoe, Transformers, "Phi-3.5-MoE: experts, chosen by SparseMixer"},
      {"qwen2", buildQwen2, Transformers, "Qwen1.5 to 2.5"},
      {"qwen2_moe", buildQwen2Moe, Transformers, "Experts, and a gated shared one"},
      {"qwen3", buildQwen3, Transformers, "Norms over queries and keys"},
      {"qwen3_moe", buildQwen3Moe, Transformers, "The same, with experts"},
      {"smollm3", buildSmolLm3, Transformers, "Every fourth layer has no RoPE"},
  });
  return all;
}

} // namespace lfc::models
