#include "runtime/device/gpu/base/GpuInfo.h"

#include "runtime/ranks/Launcher.h"

#include <fmt/ranges.h>

#include <array>
#include <cstdlib>

namespace lfc::runtime::gpu {
namespace {

/// An allowance for the driver's context, the libraries' code and the graphs.
constexpr uint64_t reservedBytes = 1 << 30;

bool mayShareCards() { return wholeVariable("LFC_SHARE_GPUS").value_or(0) != 0; }

/// With only its driver and the count.
Card startDriver(const Binding &binding) {
  Card card{std::make_shared<Driver>(binding)};
  const Driver &driver = *card.driver;
  Status result = driver.init(0);
  if (result == 0)
    result = driver.deviceCount(&card.count);
  if (result != 0 && !binding.lists("driver.values.no_device", std::to_string(result)))
    throw InputError("the driver of {} does not start: {}; see whether the vendor's own tools "
                     "show the card",
                     binding.target, driver.describe(result));
  if (result != 0 || card.count == 0)
    throw Absent(
        "the driver of {} finds no usable GPU{}", binding.target,
        binding.has("sdk.visible_devices") ? "; check " + binding.text("sdk.visible_devices") : "");
  return card;
}

void describe(Card &card, int ordinal) {
  const Driver &driver = *card.driver;
  auto attribute = [&](std::string_view name) {
    int value = 0;
    driver.check(driver.deviceAttribute(&value, driver.library.value(name), card.device),
                 fmt::format("read the GPU's {}", name));
    return value;
  };
  driver.check(driver.device(&card.device, ordinal), "find the GPU");
  std::array<char, 256> name = {};
  driver.check(driver.deviceName(name.data(), name.size() - 1, card.device), "name the GPU");
  size_t free = 0;
  if (driver.setDevice)
    driver.check(driver.setDevice(card.device), "choose the GPU");
  driver.check(driver.setDevice ? driver.freeMemory(&free, &card.totalBytes)
                                : driver.deviceMemory(&card.totalBytes, card.device),
               "measure the GPU's memory");
  card.name = name.data();
  card.multiprocessors = attribute("multiprocessor_count");
  card.version = fmt::format("{}.{}", attribute("major_version"), attribute("minor_version"));
}

} // namespace

Card Card::first(const Binding &binding) {
  Card card = startDriver(binding);
  describe(card, 0);
  return card;
}

Card Card::ofThisRank(const Binding &binding) {
  std::optional<Launcher> launcher = detectLauncher();
  // The collective library refuses two ranks on a card, unless it takes them for two hosts.
  const char *host = binding.has("collectives.host_variable")
                         ? binding.text("collectives.host_variable").c_str()
                         : nullptr;
  if (launcher && host && mayShareCards())
    setenv(host, fmt::format("lfc-rank-{}", launcher->rank).c_str(), /*overwrite=*/1);
  Card card = startDriver(binding);
  // A launcher may show each rank only its own card.
  if (launcher && card.count > 1 && !(host && std::getenv(host)))
    card.checkRoomFor(launcher->localSize);
  describe(card, launcher ? launcher->localRank % card.count : 0);
  card.checkVersion();
  return card;
}

void Card::checkRoomFor(int ranks) const {
  if (ranks > count && !mayShareCards())
    throw InputError("{} ranks are to run on this machine, but it shows {} GPU{}; spread them over "
                     "more hosts with srun, mpirun or torchrun, compile with a smaller `parallel` "
                     "layout, or set LFC_SHARE_GPUS=1 for a slow trial",
                     ranks, count, count == 1 ? "" : "s");
}

void Card::checkVersion() const {
  if (binding().has("versions") && !binding().lists("versions", version))
    throw InputError("code for {} runs on cards of version {}, but the {} has version {}; compile "
                     "with the target that `lfc targets` names for this machine",
                     binding().target, fmt::join(binding().list("versions"), ", "), name, version);
}

uint64_t Card::usableBytes() const {
  return totalBytes - std::min<uint64_t>(totalBytes, reservedBytes);
}

} // namespace lfc::runtime::gpu
