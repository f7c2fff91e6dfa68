// The input is a staged suite's suite.json.

#include "test/fuzz/Fuzz.h"
#include "tools/lib/conformance/Manifest.h"

void lfc::fuzz::parse(std::string_view input) {
  auto manifest = conformance::Manifest::read(put("suite.json", input).parent_path());
  for (const conformance::StagedCheck &check : manifest.checks)
    conformance::worstDifference({{"loss", {5.5, 0}}}, check.expected);
}
