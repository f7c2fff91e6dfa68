#include "runtime/support/Json.h"
#include "runtime/weights/ModelFolder.h"
#include "test/runtime/Fixtures.h"

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include <cmath>

namespace lfc::test {
namespace {

using nlohmann::json;
using testing::HasSubstr;

TEST(Json, ReadsWhatPythonWrites) {
  json value = parseJson("\xEF\xBB\xBF{\r\n\"a\": [Infinity, -Infinity, NaN],\r\n"
                         R"("b": "NaN \" Infinity"})",
                         "x");
  EXPECT_EQ(value["a"][0].get<double>(), INFINITY);
  EXPECT_EQ(value["a"][1].get<double>(), -INFINITY);
  EXPECT_TRUE(std::isnan(value["a"][2].get<double>()));
  EXPECT_EQ(value["b"].get<std::string>(), "NaN \" Infinity");
}

TEST(Json, WritesNonFiniteNumbersAsStrictJson) {
  std::string text = dumpJson(parseJson(R"({"a": [0.5, -Infinity]})", "x"));
  EXPECT_EQ(text, R"({"a":[0.5,{"__float__":"-Infinity"}]})");
  EXPECT_EQ(parseJson(text, "x")["a"][1].get<double>(), -INFINITY);
}

TEST(Json, NamesTheFileAndTheFault) {
  EXPECT_THAT(errorOf([] { parseJson("{\n\"a\": }", "c.json"); }),
              HasSubstr("c.json is not valid JSON: parse error at line 2"));
  EXPECT_THAT(errorOf([] { parseJson("\"open\\", "c.json"); }), HasSubstr("not valid JSON"));
  EXPECT_THAT(errorOf([] { parseJson(std::string(100000, '['), "c.json"); }), HasSubstr("nests"));
  TempFolder temp;
  put(temp / "list.json", "[]");
  EXPECT_THAT(errorOf([&] { readJsonObject(temp / "list.json"); }), HasSubstr("an object"));
  EXPECT_THAT(errorOf([&] { readJsonObject(temp / "no.json"); }), HasSubstr("no.json: No such"));
}

TEST(ModelConfig, OverridesReplaceWholeKeys) {
  TempFolder temp;
  put(temp / "config.json", R"({"a": 1, "rope": {"x": 1, "y": 2}, "window": 4})");
  EXPECT_EQ(readModelConfig(temp.path(), R"({"rope": {"x": 3}, "window": null})"),
            R"({"a":1,"rope":{"x":3},"window":null})");
}

} // namespace
} // namespace lfc::test
