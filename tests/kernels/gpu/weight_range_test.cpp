// Weights that a GPU's f16 tiles cannot hold are refused as they load.
#include <doctest/doctest.h>

#include <cstring>
#include <functional>
#include <limits>
#include <vector>

#include "kernels/moe/ops.h"
#include "kernels/quant/half.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"
#include "tests/weights/scratch.h"

namespace tessera::test {
namespace {

using doctest::Contains;
using enum TensorType;

constexpr int kSize = 256;

// A square matrix of ordinary weights, in whose blocks a test may plant other bytes.
class Weights {
 public:
  explicit Weights(TensorType type) : type_(type) {
    Random random(1);
    const RandomMatrix matrix(random, type, kSize, kSize);
    bytes_.assign(matrix.host().data, matrix.host().data + matrix.host().bytes());
  }

  template <class T>
  Weights& with_block(int block, T start) {
    std::memcpy(&bytes_[static_cast<size_t>(block) * traits_of(type_).block_bytes], &start,
                sizeof start);
    return *this;
  }
  template <class T>
  Weights& with_last_block(T start) {
    return with_block(blocks() - 1, start);
  }
  template <class T>
  Weights& with_all_blocks(T start) {
    for (int block = 0; block < blocks(); ++block) with_block(block, start);
    return *this;
  }

  HostMatrix host() const { return {type_, kSize, kSize, bytes_.data()}; }

 private:
  int blocks() const { return kSize * kSize / traits_of(type_).block_weights; }

  TensorType type_;
  std::vector<uint8_t> bytes_;
};

uint8_t mxfp4_scale(int exponent) { return 128 + exponent; }

void check_load(const char* verdict, const std::function<void(Device&)>& load) {
  for_each_target(
      verdict,
      [&](Target& target) {
        CHECK(refusal_of([&] { load(target.device()); }) == Contains(verdict));
      },
      Where::kGpus);
}

void check_load(const char* verdict, const Weights& weights) {
  const HostMatrix host = weights.host();
  CAPTURE(traits_of(host.type).name);
  check_load(verdict, [&](Device& device) { device.load_matrix({&host, 1}); });
}

TEST_CASE("weight range: one block beyond f16 is refused") {
  check_load("accepted", Weights(MXFP4).with_last_block(mxfp4_scale(12)));
  for (const int exponent : {13, 16, 127}) {
    check_load("too large", Weights(MXFP4).with_block(0, mxfp4_scale(exponent)));
    check_load("too large", Weights(MXFP4).with_last_block(mxfp4_scale(exponent)));
  }
  check_load("accepted", Weights(F32).with_last_block(-65504.0F));
  check_load("too large", Weights(F32).with_last_block(-1e5F));
  check_load("too large", Weights(BF16).with_block(0, float_to_bf16(1e5F)));
  for (const TensorType type : {Q8_0, Q4_0, Q5_K, IQ4_XS})
    check_load("too large", Weights(type).with_last_block(float_to_f16(60000)));
}

TEST_CASE("weight range: underflow is refused only where it loses the whole matrix") {
  check_load("accepted", Weights(MXFP4).with_last_block(mxfp4_scale(-30)));
  check_load("accepted", Weights(MXFP4).with_all_blocks(mxfp4_scale(-19)));
  check_load("too small", Weights(MXFP4).with_all_blocks(mxfp4_scale(-25)));
  check_load("accepted", Weights(MXFP4).with_all_blocks(mxfp4_scale(-128)));
  check_load("too small", Weights(F32).with_all_blocks(1e-8F));
  check_load("accepted", Weights(F32).with_all_blocks(0.0F));
  check_load("accepted", Weights(F16).with_all_blocks(float_to_f16(0x1p-24F)));
}

TEST_CASE("weight range: an infinity in the file is left to the requests that meet it") {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  check_load("accepted", Weights(F32).with_last_block(kInfinity));
  check_load("accepted", Weights(Q8_0).with_last_block(float_to_f16(kInfinity)));
}

TEST_CASE("weight range: a gate and an up projection count apart, and experts together") {
  const Weights plain(MXFP4);
  const Weights tiny = Weights(MXFP4).with_all_blocks(mxfp4_scale(-30));
  const Weights huge = Weights(MXFP4).with_last_block(mxfp4_scale(13));
  check_load("too small",
             [&](Device& device) { device.load_gated(plain.host(), tiny.host(), {}); });
  check_load("too small",
             [&](Device& device) { device.load_gated(tiny.host(), plain.host(), {}); });

  const auto experts_with = [&](const Weights& down) {
    return [&](Device& device) {
      std::vector<HostExpert> experts(4, {plain.host(), plain.host(), plain.host()});
      experts[2].down = down.host();
      device.load_experts(experts, 2, {});
    };
  };
  check_load("accepted", experts_with(tiny));
  check_load("too large", experts_with(huge));
}

}  // namespace
}  // namespace tessera::test
