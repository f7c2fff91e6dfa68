// The input is a target's description, or a cluster's.

#include "test/fuzz/Fuzz.h"
#include "tools/lib/compiler/targets/Descriptions.h"
#include "tools/lib/compiler/targets/Probe.h"
#include "tools/lib/planner/costs/Cluster.h"

void lfc::fuzz::parse(std::string_view input) {
  std::filesystem::path file = put("card.yaml", input);
  if (input.find("devices_per_host") != std::string_view::npos) {
    costs::Cluster({"cpu", true}, costs::ClusterFile::load(file), 4).resolved.toYaml();
    return;
  }
  codegen::Target target = targets::findGpu(file).value();
  targets::bindingOf(target);
  costs::Cluster({target.name, false, {}, target.gpu->settings}, {}, 4).resolved.toYaml();
}
