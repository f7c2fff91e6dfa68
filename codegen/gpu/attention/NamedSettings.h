// The one place where the named settings of `graph.attention`, which libraries and the CPU
// recognise, become the functions that AttentionProblem.h describes.

#pragma once

#include "codegen/gpu/attention/ScoreFunction.h"
#include "dialects/graph/Graph.h"

namespace lfc::codegen {

ScalarFunction maskFunctionOf(graph::AttentionAttr settings);
/// `heads` are the op's own.
ScoreFunction scoreFunctionOf(graph::AttentionAttr settings, int64_t heads);

} // namespace lfc::codegen
