// The input is a recipe, and perhaps an argument.

#include "runtime/recipe/Recipe.h"
#include "runtime/train/Train.h"
#include "test/fuzz/Fuzz.h"

void lfc::fuzz::parse(std::string_view input) {
  auto [text, argument] = split(input);
  recipe::Settings settings("input");
  settings.addText(std::string(text), "input");
  if (!argument.empty())
    settings.addArguments({std::string(argument)});
  recipe::Recipe recipe = settings.read();
  // An artifact stores it so, and lfc-run must be able to read that.
  try {
    recipe::Settings again("input");
    again.addText(recipe.run.recipe, "stored");
    again.read();
  } catch (const InputError &error) {
    throw RunError("{} in\n{}", error.what(), recipe.run.recipe);
  }
  runtime::checkOptions(recipe.run);
}
