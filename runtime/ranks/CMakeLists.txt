find_package(Threads REQUIRED)
# Only the header is needed here: the library is opened at run time.
find_path(LFC_OPEN_MPI_HEADERS mpi.h REQUIRED
  HINTS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/openmpi/include PATH_SUFFIXES openmpi)

lfc_library(lfc_ranks .)
target_include_directories(lfc_ranks SYSTEM PUBLIC ${LFC_OPEN_MPI_HEADERS})
target_link_libraries(lfc_ranks
  PUBLIC lfc_schema lfc_fmt PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
