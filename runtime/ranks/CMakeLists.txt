add_library(lfc_ranks STATIC Job.cpp)
target_link_libraries(lfc_ranks PUBLIC lfc_schema fmt::fmt-header-only)
