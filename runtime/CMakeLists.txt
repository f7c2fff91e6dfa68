set(CMAKE_POSITION_INDEPENDENT_CODE ON) # for liblfc.so

find_program(LFC_FLATC flatc REQUIRED)
set(schema_header ${CMAKE_CURRENT_BINARY_DIR}/artifact/Artifact_generated.h)
add_custom_command(
  OUTPUT ${schema_header}
  COMMAND ${LFC_FLATC} --cpp --cpp-std c++17 --scoped-enums --gen-object-api --reflect-types
          -o ${CMAKE_CURRENT_BINARY_DIR}/artifact ${CMAKE_CURRENT_SOURCE_DIR}/artifact/Artifact.fbs
  DEPENDS artifact/Artifact.fbs)
add_library(lfc_schema INTERFACE ${schema_header})

add_library(lfc_fmt STATIC support/Fmt.cpp)
target_include_directories(lfc_fmt SYSTEM PUBLIC
  $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)

add_library(lfc_support STATIC
  support/Cache.cpp support/File.cpp support/Hash.cpp support/Interruption.cpp support/Json.cpp
  support/Log.cpp support/Subprocess.cpp)
target_link_libraries(lfc_support PUBLIC lfc_fmt nlohmann_json::nlohmann_json)

add_subdirectory(ranks)
add_subdirectory(device)

# Everything above the Device interface.
add_library(lfc_runtime STATIC
  artifact/ArtifactFile.cpp
  artifact/Finish.cpp
  artifact/Verify.cpp
  artifact/verify/Checker.cpp
  artifact/verify/Collective.cpp
  artifact/verify/Compute.cpp
  artifact/verify/Model.cpp
  artifact/verify/Program.cpp
  checkpoint/Checkpoint.cpp
  checkpoint/RunFolder.cpp
  checkpoint/RunLock.cpp
  data/Dataset.cpp
  data/Images.cpp
  data/Row.cpp
  data/SampleRows.cpp
  data/SampleSurvey.cpp
  data/Samples.cpp
  data/TokenFile.cpp
  data/WatchedFile.cpp
  generate/Rows.cpp
  generate/Sampler.cpp
  generate/Serve.cpp
  profile/Describe.cpp
  profile/Measure.cpp
  train/Advance.cpp
  train/CheckOptions.cpp
  train/Checkpointer.cpp
  train/Diagnose.cpp
  train/EventFile.cpp
  train/Feeder.cpp
  train/Inputs.cpp
  train/LoadModel.cpp
  train/Metrics.cpp
  train/Packing.cpp
  train/Parentage.cpp
  train/Plan.cpp
  train/Progress.cpp
  train/Reference.cpp
  train/ReferenceModel.cpp
  train/Schedule.cpp
  train/ScoringPass.cpp
  train/Session.cpp
  train/Settings.cpp
  train/Start.cpp
  train/StartingModel.cpp
  train/Stepper.cpp
  train/StopRequest.cpp
  train/Train.cpp
  weights/AdapterFolder.cpp
  weights/BlockScales.cpp
  weights/Companions.cpp
  weights/ExportTensors.cpp
  weights/FilePlan.cpp
  weights/MergeAdapter.cpp
  weights/MergedReader.cpp
  weights/ModelFolder.cpp
  weights/Narrowing.cpp
  weights/Placement.cpp
  weights/Safetensors.cpp
  weights/SaveTensors.cpp
  weights/TensorFiles.cpp
  weights/TensorTable.cpp
  weights/UnlearntTokens.cpp
  weights/WeightNames.cpp)
target_link_libraries(lfc_runtime PUBLIC lfc_schema lfc_device lfc_support)

lfc_precompiled_header(lfc_runtime_header)
lfc_reuse_header(lfc_runtime_header lfc_device lfc_launch lfc_ranks lfc_runtime)
lfc_compile_by_folder(lfc_runtime)
