#include "models/blocks/Attention.h"

#include "models/blocks/Images.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {

Tensor splitHeads(Tensor x, int64_t size) {
  return x.reshape({x.shape()[0], x.shape()[1], x.shape()[2] / size, size});
}

Tensor attend(ModelBuilder &b, const std::string &name, Tensor query, Tensor key, Tensor value,
              const AttentionSettings &settings) {
  b.setName(name);
  Shape shape(query.shape());
  shape.back() = value.shape().back();
  bool drops = static_cast<float>(settings.dropout) > 0 && b.isTraining();
  Value random = drops ? b.randomState("attention_dropout", name) : Value();
  auto attribute = AttentionAttr::get(
      b.getContext(), b.getF32FloatAttr(settings.scale), !settings.ofImages,
      settings.window < b.getLongestRow() ? settings.window : 0,
      drops ? b.getF32FloatAttr(settings.dropout) : nullptr, 0, 0,
      settings.softcap > 0 ? b.getF32FloatAttr(settings.softcap) : nullptr, settings.alibi,
      b.getBatch().slots > 0 && b.separatesSamples() ? b.getLongestRow() : 0);
  bool isLong = b.getBatch().hasLongSpans ||
                (b.getBatch().slots > 0 && static_cast<float>(settings.dropout) > 0);
  Value spans;
  if (settings.ofImages)
    spans = patchInput(b, "patch_spans", shape[1], spanWords, b.getI32Type());
  else if (b.separatesSamples())
    spans = b.microBatch().tokenInput("spans", isLong ? longSpanWords : spanWords);
  Type lse = typeOf(query).clone({shape[0], shape[2], shape[1]});
  auto attention = AttentionOp::create(b, typeOf(query).clone(shape), lse, query, key, value,
                                       random, nullptr, spans, attribute);
  return b(attention.getOutput()).reshape({shape[0], shape[1], shape[2] * shape[3]});
}

Tensor AttentionLayers::project(const std::string &name, Tensor x) {
  const auto [heads, kvHeads, size] = shared.sizes;
  auto toHeads = [&](const std::string &part, Axis axis) {
    axis.size *= size;
    Tensor all = linear(b, name + part, x, "hidden", axis, {shared.deviation, form.qkvBias});
    b.offerSlices(name + part + ".weight", "heads", slicesOf(0, size));
    return all;
  };
  if (form.form == SelfAttention::Form::Apart) {
    Tensor queries = splitHeads(toHeads(".q_proj", {"heads", heads}), size);
    if (count++ % form.layersPerKeys == 0) {
      keys = splitHeads(toHeads(".k_proj", {"kv_heads", kvHeads}), size);
      values = splitHeads(toHeads(".v_proj", {"kv_heads", kvHeads}), size);
    }
    return queries;
  }
  // One matrix has one cut, so ranks that share a KV head all project its queries too.
  Tensor all = toHeads(form.joined, {"kv_heads", heads + 2 * kvHeads});
  int64_t group = heads / kvHeads;
  auto parts = form.form == SelfAttention::Form::Joined
                   ? all.split(2, {heads * size, kvHeads * size, kvHeads * size})
                   : splitHeads(all, (group + 2) * size).split(3, {group * size, size, size});
  auto shaped = [&](Tensor part, int64_t own) {
    return part.reshape({x.shape()[0], x.shape()[1], own, size});
  };
  keys = shaped(parts[1], kvHeads);
  values = shaped(parts[2], kvHeads);
  return shaped(parts[0], heads);
}

Tensor AttentionLayers::next(const std::string &name, Tensor x, int64_t window) {
  auto prepare = [&](Tensor heads, const std::string &norm) {
    bool normsFirst = !norm.empty() && !form.normsAfterRotation;
    if (normsFirst && shared.rotate && shared.rotate->turnsHalves(heads.shape().back()))
      return shared.rotate->turn(shared.norm.inParts(b, name + norm, heads, "head_size", 2));
    if (normsFirst)
      heads = shared.norm(b, name + norm, heads, "head_size");
    b.setName(name);
    if (shared.rotate)
      heads = (*shared.rotate)(heads);
    return norm.empty() || normsFirst ? heads : shared.norm(b, name + norm, heads, "head_size");
  };
  Tensor q = prepare(project(name, x), form.queryNorm);
  Tensor k = prepare(keys, form.queryNorm.empty() ? "" : form.keyNorm);
  Tensor y = attend(b, name, q, k, values,
                    {form.scale.value_or(1 / std::sqrt(shared.sizes.size)), window, shared.dropout,
                     form.softcap, form.alibi, shared.ofImages});
  return linear(b, name + form.output, y, "heads", {"hidden", x.shape().back()},
                {shared.deviation, form.outputBias});
}

} // namespace lfc::models
