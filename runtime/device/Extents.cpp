#include "runtime/device/Extents.h"

namespace lfc::runtime {
namespace {

void shorten(schema::GemmT &gemm, Share share) {
  bool isBatch = gemm.c->shape.size() == 3;
  for (auto [view, follows] : {std::pair(gemm.a.get(), true),
                               {gemm.b.get(), isBatch || gemm.transpose_a},
                               {gemm.c.get(), isBatch || !gemm.transpose_a},
                               {gemm.addend.get(), isBatch}})
    if (view && follows)
      view->shape[0] = share.of(view->shape[0]);
}

void shortenSequences(std::initializer_list<schema::ViewT *> views, Share share) {
  for (schema::ViewT *view : views)
    view->shape[1] = share.of(view->shape[1]);
}

/// Only its gradient reads `lse`, which has the same extent, and so the same dense layout.
void shorten(schema::AttentionT &attention, Share share, uint64_t segments) {
  attention.segments = attention.spans ? segments : 0;
  if (!share.count)
    return;
  int64_t whole = attention.q->shape[1];
  shortenSequences({attention.q.get(), attention.k.get(), attention.v.get(), attention.out.get()},
                   share);
  int64_t length = attention.q->shape[1], heads = attention.q->shape[2];
  attention.lse->shape = {1, heads, length};
  attention.lse->strides = {heads * length, length, 1};
  if (attention.origin) // which places only rows and heads
    attention.whole_length = length;
  if (auto &spans = attention.spans)
    *spans = {spans->offset(), spans->bytes() / whole * length};
}

} // namespace

Extents::Extents(const schema::Artifact &artifact) : artifact(artifact) {
  for (const schema::Extent *extent : *artifact.extents())
    counts.push_back(extent->size());
}

void Extents::set(std::span<const uint32_t> now, uint64_t samples) {
  std::ranges::copy(now, counts.begin());
  for (segmentBound = samples > 0 ? 16 : 0; segmentBound < samples;)
    segmentBound *= 4;
}

bool Extents::followOneCount(const schema::Command &first, const schema::Command &second) const {
  const schema::Extent &one = *artifact.extents()->Get(first.extent());
  const schema::Extent &other = *artifact.extents()->Get(second.extent());
  return one.name()->string_view() == other.name()->string_view() && one.second() == other.second();
}

Share Extents::shareOf(const schema::Command &command) const {
  if (command.extent() < 0)
    return {};
  return {&counts[command.extent()], artifact.extents()->Get(command.extent())->size()};
}

ShortCommand::ShortCommand(const schema::Command &command, Share share, uint64_t segments) {
  std::unique_ptr<schema::CommandT> copy(command.UnPack());
  copy->extent = -1;
  if (schema::GemmT *gemm = copy->operation.AsGemm()) {
    shorten(*gemm, share);
  } else if (schema::AttentionT *attention = copy->operation.AsAttention()) {
    shorten(*attention, share, segments);
  } else if (schema::AttentionGradT *grad = copy->operation.AsAttentionGrad()) {
    shorten(*grad->forward, share, segments);
    shortenSequences({grad->d_out.get(), grad->dq.get(), grad->dk.get(), grad->dv.get()}, share);
  }
  storage = packTable(*copy);
}

} // namespace lfc::runtime
