// All ops of the dialect.

include "dialects/graph/StateOps.td"
include "dialects/graph/PrimitiveOps.td"
include "dialects/graph/CompositeOps.td"
include "dialects/graph/ExpertOps.td"
include "dialects/graph/MuonOps.td"
include "dialects/graph/RecurrentOps.td"
include "dialects/graph/SparseOps.td"
