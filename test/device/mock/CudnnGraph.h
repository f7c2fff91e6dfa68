#pragma once

#include <cudnn.h>

#include <cstring>
#include <map>
#include <vector>

namespace lfc::test::mock {

/// Any of cuDNN's backend descriptors: it only remembers what it was told.
struct Descriptor {
  cudnnBackendDescriptorType_t type;
  std::map<cudnnBackendAttributeName_t, std::vector<char>> attributes;

  template <typename Value>
  std::vector<Value> list(cudnnBackendAttributeName_t name) const {
    const std::vector<char> &bytes = attributes.at(name);
    std::vector<Value> values(bytes.size() / sizeof(Value));
    std::memcpy(static_cast<void *>(values.data()), bytes.data(), bytes.size());
    return values;
  }
  template <typename Value>
  Value get(cudnnBackendAttributeName_t name) const {
    return list<Value>(name).at(0);
  }
  const Descriptor &child(cudnnBackendAttributeName_t name) const {
    return *get<Descriptor *>(name);
  }
};

/// Computes an operation graph, an operation at a time. `addresses` are by tensor number.
/// Its random numbers are the schema's, with the seed for the key and the offset for the step.
void interpret(const Descriptor &graph, const std::map<int64_t, void *> &addresses);

} // namespace lfc::test::mock
