#include <doctest/doctest.h>
#include <fmt/format.h>

#include "tests/kernels/gemm/gemm_case.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test::gemms {
namespace {

using enum TensorType;

constexpr int kTokenCounts[] = {1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 32, 33, 64, 65, 127, 129, 300, 513};
constexpr Activation kGelu{.curve = Activation::Curve::kGelu};

TEST_CASE("gemm: each kernel once" * doctest::test_suite("quick")) {
  for (const TypeTraits& traits : kTensorTypes) Gemm({{traits.type, 40}}, 256).check({1, 4, 5, 33});
  Gemm({{Q4_K, 130}, {Q6_K, 20}}, 1280, Op::kAdd).check({1, 3, 9, 17, 32, 65, 130, 257});
  Gemm({{Q4_K, 64}, {Q4_K, 64}}, 256, Op::kGated).check({2, 40});
  Gemm({{Q5_0, 32}, {Q8_0, 32}}, 96, Op::kGated).check({2, 40});
  Gemm({{Q4_K, 130}, {Q6_K, 20}}, 1280).check_normed({1, 2, 3, 5, 40});
  Gemm({{Q8_0, 64}, {Q8_0, 64}}, 576, Op::kGated).check_normed({1, 2, 3, 5, 40});
  Gemm({{Q8_0, 64}, {Q8_0, 64}}, 576, Op::kGated).with(kGelu).check_summed({1, 2, 40});
  Gemm({{Q8_0, 256}}, 256).in_blocks(2).check({1, 4, 40});
}

TEST_SUITE_BEGIN("gemm");

TEST_CASE("gemm: every type") {
  for (const TypeTraits& traits : kTensorTypes)
    Gemm({{traits.type, 139}}, 768).check({1, 3, 4, 7, 16, 32, 33, 129});
}

TEST_CASE("gemm: an output that stops short") {
  Gemm({{Q6_K, 700}, {Q4_K, 20}}, 512).only_first(256).check({1, 5, 33, 130});
  Gemm({{Q8_0, 700}}, 512).only_first(384).check_normed({1, 3, 9});
}

TEST_CASE("gemm: int8 GEMMs add no error of their own") {
  for (const TypeTraits& traits : kTensorTypes)
    Gemm({{traits.type, 24}}, 4096).check_exactly({1, 9, 40});
}

TEST_CASE("gemm: a precise matrix meets f16 activations on a GPU") {
  for (const TypeTraits& traits : kTensorTypes)
    Gemm({{traits.type, 139}}, 768).precisely().check({1, 7, 129}, Where::kGpus);
  Gemm({{Q4_K, 4608}, {Q8_0, 4608}}, 256).precisely().check_normed({1, 200});
}

TEST_CASE("gemm: every type in large tiles, on GPUs") {
  for (const TypeTraits& traits : kTensorTypes) {
    const int cols = traits.block_weights == 256 ? 512 : 320;
    Gemm({{traits.type, 1030}}, cols).check({801}, Where::kGpus);
    Gemm({{traits.type, 1030}}, cols).precisely().check({801}, Where::kGpus);
  }
}

TEST_CASE("gemm: small batches with several strips in a block, on GPUs") {
  for (const TypeTraits& traits : kTensorTypes)
    Gemm({{traits.type, 6400}}, 768).check({2, 16, 32}, Where::kGpus);
  Gemm({{Q4_K, 4096}, {Q8_0, 1000}, {Q6_K, 1030}}, 1280).check({5, 9, 31}, Where::kGpus);
  Gemm({{F16, 30'000}, {F16, 30'000}}, 96, Op::kGated).check({8, 17}, Where::kGpus);
  Gemm({{Q8_0, 8192}}, 512, Op::kAdd).in_blocks(8).check({3, 12, 32}, Where::kGpus);
  Gemm({{Q5_0, 40}}, 16'416).check({2, 16, 32}, Where::kGpus);  // Round the ring several times.
}

TEST_CASE("gemm: every count of tokens") {
  Gemm({{Q4_K, 150}}, 512).check(kTokenCounts);
  Gemm({{Q6_K, 129}}, 256).check(kTokenCounts);
  Gemm({{Q8_0, 77}}, 576).check(kTokenCounts);
  Gemm({{F16, 50}}, 96).check(kTokenCounts);
}

TEST_CASE("gemm: awkward shapes") {
  for (const TypeTraits& traits : kTensorTypes)
    for (const int cols : {32, 96, 576, 896})
      if (cols % traits.block_weights == 0)
        Gemm({{traits.type, 13 + cols / 32}}, cols).check({1, 4, 17, 65});
  for (const int rows : {1, 7, 8, 9, 17, 127, 128, 257, 1001})
    Gemm({{Q4_K, rows}}, 256).check({1, 3, 9, 65});
  Gemm({{Q4_K, 24}}, 12288).check({1, 17, 65});
}

TEST_CASE("gemm: float weights of any width, on the CPU") {
  for (const int cols : {1, 7, 100}) {
    Gemm({{F32, 5}, {BF16, 33}}, cols).check({1, 31}, Where::kCpu);
    Gemm({{F16, 43}, {F16, 43}}, cols, Op::kGated).check({1, 31}, Where::kCpu);
  }
}

TEST_CASE("gemm: stacked parts") {
  Gemm({{Q4_K, 256}, {Q4_K, 64}, {Q6_K, 64}}, 512).check({1, 4, 8, 32, 33, 300});
  Gemm({{Q5_0, 192}, {Q5_0, 64}, {Q8_0, 64}}, 576).check({1, 17, 129});
  Gemm({{Q8_0, 5}, {BF16, 19}, {IQ4_XS, 131}, {Q2_K, 1}, {F32, 9}}, 256).check({1, 3, 9, 65});
}

TEST_CASE("gemm: adding") {
  Gemm({{Q4_K, 131}}, 256, Op::kAdd).check(kTokenCounts);
  Gemm({{Q6_K, 40}}, 4096, Op::kAdd).check({1, 32, 64});
  Gemm({{BF16, 21}, {Q5_1, 70}}, 896, Op::kAdd).check({1, 9, 65});
}

TEST_CASE("gemm: gated") {
  for (const TypeTraits& traits : kTensorTypes)
    Gemm({{traits.type, 96}, {traits.type, 96}}, 256, Op::kGated).check({1, 4, 17, 65});
  Gemm({{Q4_K, 160}, {Q4_K, 160}}, 256, Op::kGated).check(kTokenCounts);
}

TEST_CASE("gemm: each activation") {
  constexpr Activation kLimited{.limit = 1.5F};
  constexpr Activation kBoth{Activation::Curve::kGelu, 0.5F};
  for (const Activation activation : {kGelu, kLimited, kBoth}) {
    Gemm({{Q4_K, 160}, {Q4_K, 160}}, 512, Op::kGated).with(activation).check({1, 4, 17, 65, 300});
    Gemm({{F16, 40}, {F16, 40}}, 96, Op::kGated).with(activation).check({1, 9, 65});
    Gemm({{Q4_0, 96}, {Q8_0, 96}}, 576, Op::kGated).with(activation).check_normed({1, 9, 65});
  }
}

TEST_CASE("gemm: block-diagonal") {
  for (const TensorType type : {Q8_0, Q4_K, IQ2_XXS, F16}) {
    Gemm({{type, 384}}, 512).in_blocks(3).check({1, 4, 9, 17, 40, 130});
    Gemm({{type, 64}}, 1024).in_blocks(2).check({1, 4, 17, 130});
  }
  Gemm({{Q5_1, 1024}}, 256, Op::kAdd).in_blocks(4).check({1, 3, 32, 300});
  Gemm({{Q8_0, 35}}, 256).in_blocks(7).check_normed({1, 3, 40});
}

TEST_CASE("gemm: matrices that make no GEMM are refused") {
  const std::vector<uint8_t> bytes(size_t{4} * 32 * 256);
  const HostMatrix indices{I32, 32, 256, bytes.data()};
  const HostMatrix weights{F32, 32, 256, bytes.data()};
  for_each_target("refusals", [&](Target& target) {
    Device& device = target.device();
    const doctest::Contains type("cannot be of type I32");
    CHECK_THROWS_WITH(device.load_matrix({&indices, 1}), type);
    CHECK_THROWS_WITH(device.load_gated(weights, indices, {}), type);
    CHECK_THROWS_WITH(device.load_diagonal(indices, 2), type);
    CHECK_THROWS_WITH(device.load_diagonal(weights, 3), "32 rows do not make 3 equal blocks");
  });
}

TEST_CASE("gemm: gate and up of different types") {
  Gemm({{Q4_K, 160}, {Q6_K, 160}}, 512, Op::kGated).check({1, 3, 9, 32, 33, 129});
  Gemm({{IQ4_XS, 32}, {Q5_K, 32}}, 256, Op::kGated).check({1, 17, 65});
  Gemm({{Q8_0, 96}, {F16, 96}}, 576, Op::kGated).check({1, 17, 65});
  // Blocks take fewer strips of the type that is slower to dequantise.
  Gemm({{IQ3_S, 4096}, {Q3_K, 4096}}, 256, Op::kGated).check({1, 3, 17});
}

TEST_CASE("gemm: outliers of 1e5") {
  constexpr int kCols = 512;
  for (const int tokens : {1, 4, 9, 70}) {
    Random random(tokens);
    std::vector<float> x = random.activations(tokens, kCols);
    for (int token = 0; token < tokens; token += 2)
      x[token * kCols + random.below(kCols)] = token % 4 == 0 ? 1e5F : -1e5F;
    std::vector<float> norm_weight = random.normals(kCols);
    norm_weight[77] = 1e5F;
    for (const TensorType type : {Q4_K, Q8_0, BF16}) {
      Gemm plain({{type, 70}}, kCols);
      Gemm gated({{type, 256}, {type, 256}}, kCols, Op::kGated);
      Gemm down({{type, 70}}, 256, Op::kAdd);
      for_each_target("outliers", [&](Target& target) {
        const TestTensor input(target, x, kCols);
        const Array weight(target, norm_weight);
        for (const bool normalise : {false, true}) {
          const TestActivations activations(target, tokens, kCols);
          if (normalise)
            target.device().run(RmsNormOp{{input, {weight.data(), 1e-6F}, activations}});
          else
            target.device().run(ToActivationsOp{input, activations});
          plain.check_on(target, activations);
          down.check_on(target, *gated.check_on(target, activations));
        }
      });
    }
  }
}

TEST_CASE("gemm: with its norm") {
  for (const Outliers outliers : {Outliers::kNone, Outliers::kInInputs, Outliers::kInNorm})
    for (const int cols : {96, 576, 4096, 8192}) {
      const TensorType type = cols % 256 == 0 ? Q4_K : Q5_0;
      Gemm({{type, 70}, {Q8_0, 19}}, cols).check_normed({1, 2, 3, 5, 40}, outliers);
      Gemm({{type, 32}, {type, 32}}, cols, Op::kGated).check_normed({1, 2, 3, 5, 40}, outliers);
    }
  Gemm({{BF16, 50}}, 896).check_normed({1, 2, 3, 4, 5, 40});
  Gemm({{Q4_K, 32}, {Q6_K, 32}}, 512, Op::kGated).check_normed({1, 2, 3, 4, 5, 40});
  Gemm({{Q8_0, 5}, {BF16, 19}, {IQ4_XS, 131}, {Q2_K, 1}, {F32, 9}}, 256)
      .check_normed({1, 2, 3, 4, 5, 40});
}

TEST_CASE("gemm: with the residual add before its norm") {
  for (const int cols : {96, 2560, 8192, 8448, 16640}) {
    const TensorType type = cols % 256 == 0 ? Q4_K : Q5_0;
    Gemm({{type, 40}, {Q8_0, 19}}, cols).check_summed({1, 3, 40});
    Gemm({{type, 32}, {type, 32}}, cols, Op::kGated).with(kGelu).check_summed({1, 3, 40});
  }
  Gemm({{Q4_K, 32}, {Q6_K, 32}}, 512, Op::kGated).check_summed({1, 3, 40});
  // More parts than one launch takes.
  Gemm({{Q8_0, 5}, {BF16, 19}, {IQ4_XS, 131}, {Q2_K, 1}, {F32, 9}}, 256).check_summed({1, 3, 40});
}

TEST_CASE("gemm: rows of zeros") {
  for (const int tokens : {1, 40}) {
    Gemm gated({{Q4_K, 32}, {Q4_K, 32}}, 256, Op::kGated);
    Gemm down({{Q8_0, 9}}, 32);
    for_each_target("zeros", [&](Target& target) {
      const TestTensor zeros(target, std::vector<float>(size_t{256} * tokens), 256);
      const TestActivations x(target, tokens, 256);
      target.device().run(ToActivationsOp{zeros, x});
      down.check_on(target, *gated.check_on(target, x));
    });
  }
}

// Row i has the scale byte least + i. Inputs with a single 1 then give the weights back.
void check_scale_bytes(TensorType type, int least, int most, Where where) {
  constexpr int kCols = 64;
  const int rows = most - least + 1;
  const size_t block_bytes = traits_of(type).block_bytes;
  const size_t scales = type == MXFP4 || type == FP4_FAST ? 1 : 2;
  Random random(least);
  const RandomMatrix codes(random, type, rows, kCols);
  std::vector<uint8_t> bytes(codes.host().data, codes.host().data + codes.host().bytes());
  for (size_t block = 0; block < bytes.size() / block_bytes; ++block)
    std::fill_n(&bytes[block * block_bytes + (type == MXFP4 ? 0 : block_bytes - scales)], scales,
                least + block / 2);
  const HostMatrix host{type, rows, kCols, bytes.data()};

  for (const size_t tokens : {1, 4, kCols}) {
    std::vector<float> x(tokens * kCols);
    for (size_t token = 0; token < tokens; ++token) x[token * kCols + token] = 1;
    std::vector<Expected> expected;
    std::vector<float> weights(kCols);
    for (int row = 0; row < rows; ++row) {
      decode_row(host, row, weights.data());
      for (size_t token = 0; token < tokens; ++token)
        expected.push_back({token * rows + row, weights[token], {0x1p-18 * Sizes(weights).peak}});
    }
    for_each_target(
        fmt::format("{}, {} tokens", traits_of(type).name, tokens),
        [&](Target& target) {
          const auto matrix = target.device().load_matrix({&host, 1});
          const TestTensor input(target, x, kCols);
          const TestActivations activations(target, static_cast<int>(tokens), kCols);
          target.device().reserve(kCols);
          target.device().run(ToActivationsOp{input, activations});
          for (const Phase phase : target.gemm_phases()) {
            const TestTensor out(target, static_cast<int>(tokens), rows);
            target.set_phase(phase);
            target.device().run(GemmOp{activations, *matrix, out});
            target.expect_close("weights", out.read(), rows, expected, kF32);
          }
        },
        where);
  }
}

TEST_CASE("gemm: one-byte scales keep their range") {
  for (const TensorType type : {ROCmFP2, ROCmFP3, ROCmFP4, FP4_FAST})
    check_scale_bytes(type, 0, 255, Where::kEverywhere);
  check_scale_bytes(MXFP4, 16, 240, Where::kCpu);
  // From f16's least value to its greatest, as for any other weights on a GPU.
  check_scale_bytes(MXFP4, 104, 140, Where::kEverywhere);
}

TEST_CASE("gemm: weights stay near their file's size") {
  Random random(1);
  for (const TypeTraits& traits : kTensorTypes) {
    const RandomMatrix matrix(random, traits.type, 256, 1024);
    const HostMatrix host = matrix.host();
    const size_t limit = host.bytes() * 11 / 10;
    for_each_target(std::string(traits.name), [&](Target& target) {
      const size_t bytes = target.device().load_matrix({&host, 1})->bytes();
      target.expect(bytes <= limit,
                    fmt::format("{} bytes for {} in the file", bytes, host.bytes()));
    });
  }
}

TEST_CASE("gemm: full size, on GPUs") {
  if (!has_gpu()) return;
  Gemm({{Q4_K, 4096}}, 4096).check({1, 3, 4, 32, 512, 2048}, Where::kGpus);
  Gemm({{Q6_K, 4096}}, 4096, Op::kAdd).check({1, 32, 512}, Where::kGpus);
  Gemm({{Q8_0, 4096}}, 4096).check({1, 512}, Where::kGpus);
  Gemm({{Q4_K, 4096}, {Q4_K, 4096}}, 4096, Op::kGated).check({1, 4, 32, 512}, Where::kGpus);
  Gemm({{IQ2_XXS, 2048}, {IQ2_XXS, 2048}}, 4096, Op::kGated).check({1, 512}, Where::kGpus);
  Gemm({{Q8_0, 8192}}, 4096).in_blocks(8).check({1, 8, 300}, Where::kGpus);
  Gemm({{BF16, 49153}}, 576).check({1, 40}, Where::kGpus);
  // Each warp has many strips.
  Gemm({{Q4_0, 300000}}, 64).check({1}, Where::kGpus);
  // A warp's run is longer than its ring, and crosses the short slabs that end each strip.
  Gemm({{Q4_0, 40001}, {Q8_0, 9000}}, 704, Op::kAdd).check({1}, Where::kGpus);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test::gemms
