lfc_unit_test(recipe-test SOURCES RecipeTest.cpp LIBRARIES lfc_recipe)
