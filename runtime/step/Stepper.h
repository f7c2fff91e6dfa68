#pragma once

#include "runtime/artifact/Mesh.h"
#include "runtime/device/Device.h"
#include "runtime/options/RunOptions.h"
#include "runtime/step/Feeder.h"

namespace lfc::runtime {

/// The seed of the stream that the recipe names so under `seeds`.
uint64_t streamSeed(const RunOptions &options, std::string_view stream);

struct Metric {
  std::string_view name;
  float value;
};

struct StepResult {
  float loss = 0;
  float gradNorm = 0;
  /// The artifact's others, until the next step.
  std::span<const Metric> metrics;
  Workload workload;

  /// If not, the step left the weights and the optimizer's state as they were.
  bool isFinite() const;
};

/// Runs an artifact's entries on a rank's device, filling in their inputs. All ranks run an entry
/// together. Only construction allocates.
class Stepper {
public:
  /// Uploads the artifact's constants.
  Stepper(const schema::Artifact &artifact, int rank, std::unique_ptr<Device> device,
          const RunOptions &options);

  Device &device() { return *ownedDevice; }

  /// Initialises the master weights at random.
  void initialize() { run("initialize"); }
  /// Must follow any change to the masters but a step.
  void refresh() { run("refresh"); }
  /// `update` counts the optimizer's updates from 1, this one included.
  ///
  /// Given the `next` step's batch, a device that works beside the host begins on it before this
  /// returns, and so is not idle between steps. That changes no weight, so the step may still be
  /// left undone. All ranks pass the same.
  StepResult train(const Batch &batch, uint64_t step, uint64_t update, double rate,
                   std::optional<Batch> next = std::nullopt);
  /// Lets the next step do all its work itself, so that its time is a whole step's.
  void dropHeadStart() { headStart.reset(); }
  /// Gives the sum of the batch's losses, and for pairs that of their accuracies.
  std::pair<float, std::optional<float>> evaluate(const Batch &batch);

  /// An entry that takes no batch from a data set runs on what the caller has put in `inputs`.
  void run(std::string_view entry, const Counts &own = {}, uint32_t step = 0);
  void download(std::string_view output, std::span<float> values);

  Inputs inputs;
  ReferenceMargins reference;

private:
  struct RandomSite {
    std::span<int32_t> state;
    uint64_t key;
    bool second;
  };

  struct ExtentInputs {
    uint64_t Counts::*count;
    std::vector<int32_t *> copies;
  };

  /// The first micro-batch of a step is in `inputs`, and perhaps its task is on the device.
  struct HeadStart {
    Batch batch;
    uint64_t step;
    bool isInvoked = false;
  };

  void bindSitesAndExtents(const RunOptions &options);
  void bindOutputs();
  const schema::Entry &entryNamed(std::string_view name) const;
  void takeHeadStart(HeadStart next);
  void plan(const Batch &batch);
  void run(std::string_view entry, const Batch &batch, uint32_t step);
  void poisonScratch();
  void fillMicroBatch(const Batch &batch, uint32_t step, uint32_t microBatch, bool second);
  /// Uploads the inputs first, if it runs a task.
  void invoke(const schema::Invocation &invocation);
  /// As last read; empty if the artifact has no such output.
  std::optional<float> output(std::string_view name) const;

  const schema::Artifact &artifact;
  uint32_t rank;
  MeshPoint point;
  std::unique_ptr<Device> ownedDevice;
  double beta1;
  double beta2;
  std::span<int32_t> updateNumber;
  std::span<float> learningRate, biasCorrection1, biasCorrection2, targetCount, sequenceCount,
      microBatchCount;
  std::vector<RandomSite> sites;
  std::vector<ExtentInputs> extents;
  std::vector<uint32_t> extentSizes;
  Packing packing;
  /// For a task's own micro-batch and its second. A program that generates has none.
  std::vector<Feeder> feeders;
  std::array<Counts, 2> counts;
  std::vector<std::byte> poison; ///< empty unless LFC_POISON is 1
  /// The outputs that are one number, and what was last read of them.
  std::vector<const schema::Output *> scalars;
  std::vector<uint64_t> scalarOffsets;
  std::vector<float> scalarValues;
  std::vector<Metric> metrics;
  std::optional<HeadStart> headStart;
};

/// Has `takeStep` repeat a step that was not finite, and looks at the operands of each matmul and
/// attention. Returns a sentence that names the first that is not finite; or none if the device
/// cannot show them. All ranks call it together.
std::string findFirstBadTensor(const schema::Artifact &artifact, Device &device, Job &job,
                               const std::function<void()> &takeStep);

} // namespace lfc::runtime
