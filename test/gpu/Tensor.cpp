#include "test/gpu/Tensor.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>

namespace lfc::test {
namespace {

constexpr unsigned char pattern = 0xFF;

constexpr uint32_t e4m3Sign = 0x80, e4m3Nan = 0x7F;

double fromE4m3(uint32_t code) {
  int exponent = static_cast<int>(code >> 3 & 15);
  double size = std::ldexp((code & 7) + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10);
  return (code & e4m3Nan) == e4m3Nan ? NAN : (code & e4m3Sign) != 0 ? -size : size;
}

uint32_t toE4m3(double value) {
  uint32_t code = 0;
  for (; code + 1 < e4m3Nan; ++code) {
    double middle = (fromE4m3(code) + fromE4m3(code + 1)) / 2;
    if (std::abs(value) < middle || (std::abs(value) == middle && code % 2 == 0))
      break;
  }
  return code | (std::signbit(value) ? e4m3Sign : 0);
}

} // namespace

size_t bytesOf(Element element) {
  return element == Element::E4m3 ? 1 : element == Element::Bf16 ? 2 : 4;
}

const char *nameOf(Element element) {
  return std::array{"f32", "bf16", "i32", "f8E4M3FN"}[static_cast<size_t>(element)];
}

Tensor::Tensor(Element element, std::vector<int64_t> dimensions, int64_t gap)
    : element(element), shape(std::move(dimensions)), strides(shape.size()),
      lead(bytesOf(element)) {
  int64_t reach = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = reach;
    reach = reach * shape[axis] + (axis + 1 == shape.size() ? gap : 0);
    size *= shape[axis];
  }
  bytes.assign((reach + 2) * bytesOf(element), pattern);
}

Tensor Tensor::random(Element element, std::vector<int64_t> shape, int64_t gap, unsigned seed) {
  Tensor tensor(element, std::move(shape), gap);
  std::mt19937 generator(seed);
  for (int64_t index = 0; index < tensor.size; ++index)
    tensor.set(index, (static_cast<double>(generator()) / 0x1p31) - 1);
  return tensor;
}

Tensor Tensor::aligned() const {
  Tensor moved = *this;
  moved.bytes.insert(moved.bytes.begin(), 16 - lead, pattern);
  moved.lead = 16;
  return moved;
}

size_t Tensor::byteOffset(int64_t index) const {
  int64_t pitch = shape.size() > 1 ? strides[shape.size() - 2] : 0;
  return lead + (index / shape.back() * pitch + index % shape.back()) * bytesOf(element);
}

void *Tensor::data() { return &bytes[byteOffset(0)]; }

double Tensor::get(int64_t index) const {
  uint32_t bits = 0;
  std::memcpy(&bits, &bytes[byteOffset(index)], bytesOf(element));
  if (element == Element::I32)
    return static_cast<int32_t>(bits);
  if (element == Element::E4m3)
    return fromE4m3(bits);
  return std::bit_cast<float>(element == Element::Bf16 ? bits << 16 : bits);
}

void Tensor::set(int64_t index, double value) {
  auto bits = element == Element::I32 ? static_cast<uint32_t>(static_cast<int32_t>(value))
                                      : std::bit_cast<uint32_t>(static_cast<float>(value));
  if (element == Element::Bf16)
    bits >>= 16;
  if (element == Element::E4m3)
    bits = toE4m3(value);
  std::memcpy(&bytes[byteOffset(index)], &bits, bytesOf(element));
}

std::vector<double> Tensor::values() const {
  std::vector<double> all(size);
  for (int64_t index = 0; index < size; ++index)
    all[index] = get(index);
  return all;
}

bool Tensor::gapsAreIntact() const {
  std::vector<unsigned char> gaps = bytes;
  for (int64_t index = 0; index < size; ++index)
    std::memset(&gaps[byteOffset(index)], pattern, bytesOf(element));
  return gaps == std::vector<unsigned char>(gaps.size(), pattern);
}

void expectClose(const Tensor &actual, const std::vector<double> &expected, double tolerance,
                 const std::string &name) {
  ASSERT_EQ(static_cast<size_t>(actual.size), expected.size()) << name;
  EXPECT_TRUE(actual.gapsAreIntact()) << name;
  double rounding = actual.element == Element::Bf16 ? 0x1p-8 : 0;
  for (int64_t index = 0; index < actual.size; ++index)
    ASSERT_NEAR(actual.get(index), expected[index],
                tolerance + rounding * std::abs(expected[index]))
        << name << " at element " << index;
}

} // namespace lfc::test
