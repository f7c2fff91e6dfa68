// The encodings of PackedState.h, as elementwise arithmetic.
//
// A step often changes a value by less than the gap to the next that can be stored: a weight at a
// low learning rate, or a second moment with beta2 = 0.999. To round to the nearest would lose each
// such change. So a *dither*, a fraction of the gap, is added to the magnitude, which is then
// rounded down. The dithers of successive steps cover [0, 1) evenly, so changes add up as in f32.

#pragma once

#include "dialects/graph/GraphBuilder.h"
#include "runtime/options/PackedState.h"

namespace lfc::passes {

/// i32 scalars, which count in units of 2^-32.
struct Dithers {
  /// Each is the step's number times an irrational of its own, modulo 1. That is more even than
  /// random numbers are, and no layout changes it.
  explicit Dithers(graph::Tensor stepNumber);

  /// For each element. If all moments were rounded the same way at once, the whole step would be
  /// some percent too long or too short. So each is offset by a hash of its master's leading bits,
  /// which change slowly and, unlike its index, do not follow the layout.
  graph::Tensor ofMoments(const PackedField &field, graph::Tensor masters) const;

  graph::Tensor ofMasters, ofSigned, ofUnsigned;
};

graph::Tensor decodeField(const PackedField &field, graph::Tensor words);
/// Gives words whose other fields are zero.
graph::Tensor encodeField(const PackedField &field, graph::Tensor values, graph::Tensor dither);

struct SplitMasters {
  graph::Tensor weights, words;
};

graph::Tensor joinMasters(SplitMasters masters);
/// Likewise. With no dither, it rounds to the nearest.
SplitMasters splitMasters(graph::Tensor masters, graph::Tensor dither = {});

} // namespace lfc::passes
