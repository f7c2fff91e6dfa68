// The input lacks its checksum, which no mutation would get right.

#include "runtime/artifact/ArtifactFile.h"
#include "runtime/artifact/Mesh.h"
#include "runtime/weights/FilePlan.h"
#include "runtime/weights/Placement.h"
#include "test/fuzz/Fuzz.h"
#include "tools/lib/report/inspect/Inspect.h"

void lfc::fuzz::parse(std::string_view input) {
  using namespace runtime;
  ArtifactFile artifact = ArtifactFile::fromBytes(sealArtifact(input), "input");
  // What is verified must be safe to use.
  inspect::Facts facts(*artifact, {});
  inspect::describeAsJson(facts);
  inspect::describeAsTable(facts);
  inspect::describeAsPage(facts);
  planFiles(masterWeights(*artifact), {});
  for (const schema::Parameter *parameter : *artifact->model()->parameters()) {
    Placement last(*artifact, *parameter, rankCount(*artifact) - 1);
    last.forEachStretch(last.stored({0, 100}), [](Stretch) {});
  }
}
