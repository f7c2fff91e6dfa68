lfc_unit_test(runtime_test
  SOURCES
    ArtifactTest.cpp
    DataTest.cpp
    Fixtures.cpp
    JsonTest.cpp
    MetricsTest.cpp
    NarrowingTest.cpp
    PackingTest.cpp
    RanksTest.cpp
    ResumeTest.cpp
    ScheduleTest.cpp
    ShardsTest.cpp
    Storage.cpp
    SubprocessTest.cpp
    SurvivalTest.cpp
    ThreadJob.cpp
    ToyModel.cpp
    ToyRun.cpp
    TrainTest.cpp
    WeightsTest.cpp
    WorkTest.cpp
  LIBRARIES lfc_runtime)
target_compile_definitions(runtime_test PRIVATE LFC_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
