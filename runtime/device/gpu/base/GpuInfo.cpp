#include "runtime/device/gpu/base/GpuInfo.h"

#include "runtime/ranks/Launcher.h"

#include <fmt/ranges.h>

#include <array>
#include <cstdlib>

namespace lfc::runtime::gpu {
namespace {

/// An allowance for the driver's context, the libraries' code and the graphs.
constexpr uint64_t reservedBytes = 1 << 30;

bool mayShareGpus() { return wholeVariable("LFC_SHARE_GPUS").value_or(0) != 0; }

/// With only its driver and the count.
GpuInfo startDriver(const Binding &binding) {
  GpuInfo info{std::make_shared<Driver>(binding)};
  const Driver &driver = *info.driver;
  Status result = driver.init(0);
  if (result == 0)
    result = driver.deviceCount(&info.count);
  if (result != 0 && !binding.lists("driver.values.no_device", std::to_string(result)))
    throw InputError("the driver of {} does not start: {}; see whether the vendor's own tools "
                     "show the GPU",
                     binding.target, driver.describe(result));
  if (result != 0 || info.count == 0)
    throw Absent(
        "the driver of {} finds no usable GPU{}", binding.target,
        binding.has("sdk.visible_devices") ? "; check " + binding.text("sdk.visible_devices") : "");
  return info;
}

void describe(GpuInfo &info, int ordinal) {
  const Driver &driver = *info.driver;
  auto attribute = [&](std::string_view name) {
    int value = 0;
    driver.check(driver.deviceAttribute(&value, driver.library.value(name), info.device),
                 fmt::format("read the GPU's {}", name));
    return value;
  };
  driver.check(driver.device(&info.device, ordinal), "find the GPU");
  std::array<char, 256> name = {};
  driver.check(driver.deviceName(name.data(), name.size() - 1, info.device), "name the GPU");
  size_t free = 0;
  if (driver.setDevice)
    driver.check(driver.setDevice(info.device), "choose the GPU");
  driver.check(driver.setDevice ? driver.freeMemory(&free, &info.totalBytes)
                                : driver.deviceMemory(&info.totalBytes, info.device),
               "measure the GPU's memory");
  info.name = name.data();
  info.multiprocessors = attribute("multiprocessor_count");
  info.version = fmt::format("{}.{}", attribute("major_version"), attribute("minor_version"));
}

} // namespace

GpuInfo GpuInfo::first(const Binding &binding) {
  GpuInfo info = startDriver(binding);
  describe(info, 0);
  return info;
}

GpuInfo GpuInfo::ofThisRank(const Binding &binding) {
  std::optional<Launcher> launcher = detectLauncher();
  if (launcher && launcher->size > 1)
    binding.setEnvironment("collectives.environment.");
  // The collective library refuses two ranks on a GPU, unless it takes them for two hosts.
  const char *host = binding.has("collectives.host_variable")
                         ? binding.text("collectives.host_variable").c_str()
                         : nullptr;
  if (launcher && host && mayShareGpus())
    setenv(host, fmt::format("lfc-rank-{}", launcher->rank).c_str(), /*overwrite=*/1);
  GpuInfo info = startDriver(binding);
  // A launcher may show each rank only its own GPU.
  if (launcher && info.count > 1 && !(host && std::getenv(host)))
    info.checkRoomFor(launcher->localSize);
  describe(info, launcher ? launcher->localRank % info.count : 0);
  info.checkVersion();
  return info;
}

void GpuInfo::checkRoomFor(int ranks) const {
  if (ranks > count && !mayShareGpus())
    throw InputError("{} ranks are to run on this machine, but it shows {} GPU{}; spread them over "
                     "more hosts with srun, mpirun or torchrun, compile with a smaller `parallel` "
                     "layout, or set LFC_SHARE_GPUS=1 for a slow trial",
                     ranks, count, count == 1 ? "" : "s");
}

void GpuInfo::checkVersion() const {
  if (binding().has("versions") && !binding().lists("versions", version))
    throw InputError("code for {} runs on GPUs of version {}, but the {} has version {}; compile "
                     "with the target that `lfc targets` names for this machine",
                     binding().target, fmt::join(binding().list("versions"), ", "), name, version);
}

uint64_t GpuInfo::usableBytes() const {
  return totalBytes - std::min<uint64_t>(totalBytes, reservedBytes);
}

} // namespace lfc::runtime::gpu
