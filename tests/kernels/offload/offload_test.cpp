// An offloaded weight must give the bits of a resident one wherever the GPU computes it, and the
// CPU's wherever that does. Both answer to the float64 oracles of the GEMM's and the MoE's tests.
#include "kernels/offload/offload.h"

#include <doctest/doctest.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

using enum TensorType;

constexpr int kMaxRows = 300;  // More than a prefill pass ever shares with the CPU.
constexpr int kDecodeRows = 16;

const OffloadOptions kGpuOnly{.threads = 2, .invariant = true};
const OffloadOptions kHalves{.threads = 2, .rates = HostRates{1, 1, 1e6}};
const OffloadOptions kUnpinned{.threads = 2, .max_pinned = 0};

// Inputs of several sizes in both phases.
template <class Visit>
void for_each_pass(const Visit& visit) {
  for (const int rows : {1, 1, 2, 9}) visit(Phase::kDecode, rows);
  for (const int rows : {kMaxRows, 3, kMaxRows}) visit(Phase::kPrefill, rows);
}

// The CPU rounds its inputs to int8 in groups of 32, which moves a row by about 1% of its L2 norm.
// A weight that is lost, doubled or misplaced moves it by far more.
void expect_like(Target& target, const std::vector<float>& got, const std::vector<float>& resident,
                 size_t cols, bool exactly) {
  if (exactly) return target.expect(same_bits(got, resident), "offloading changed the bits");
  for (size_t first = 0; first < got.size(); first += cols) {
    double error = 0, size = 0;
    for (size_t i = first; i < first + cols; ++i) {
      error += std::pow(got[i] - resident[i], 2);
      size += std::pow(resident[i], 2);
    }
    target.expect(error <= 0.04 * 0.04 * size,
                  fmt::format("row {} is off by {}", first / cols, std::sqrt(error / size)));
  }
}

// Returns whether the GPU computed all of it.
bool expect_path(Target& target, const OffloadOptions& options, int rows) {
  const Trace trace = target.device().take_trace();
  const bool streamed = trace.kernels.contains("offload/stream");
  const bool shared = trace.kernels.contains("offload/cpu");
  const bool streams = target.phase() == Phase::kPrefill && rows == kMaxRows;
  target.expect((streams ? streamed : options.invariant || !streamed) &&
                    shared == (!streamed && !options.invariant),
                fmt::format("ran {}", trace.kernels));
  target.expect(streamed || trace.downloads + trace.waits == 0, "the host waited");
  return !shared;
}

struct Dense {
  std::vector<TensorType> types;
  int rows, cols;  // Of each part.
  bool gated = false;
};

void check(const std::vector<Dense>& shapes, const OffloadOptions& options) {
  Random random(1);
  std::vector<std::vector<RandomMatrix>> stored;
  for (const Dense& shape : shapes) {
    stored.emplace_back();
    for (const TensorType type : shape.types)
      stored.back().emplace_back(random, type, shape.rows, shape.cols);
  }
  const auto test = [&](Target& target) {
    Device& device = target.device();
    const auto offload = device.open_offload(options);
    const auto load = [&](WeightLoader& loader, size_t i) {
      std::vector<HostMatrix> parts;
      for (const RandomMatrix& part : stored[i]) parts.push_back(part.host());
      return shapes[i].gated ? loader.load_gated(parts[0], parts[1], {})
                             : loader.load_matrix(parts);
    };
    std::vector<std::unique_ptr<Matrix>> resident, offloaded;
    for (size_t i = 0; i < shapes.size(); ++i) {
      resident.push_back(load(device, i));
      offloaded.push_back(load(*offload, i));
    }
    device.reserve(kMaxRows);
    offload->reserve(kDecodeRows, 0);

    for_each_pass([&](Phase phase, int rows) {
      for (size_t i = 0; i < shapes.size(); ++i) {
        const auto& [types, part_rows, cols, gated] = shapes[i];
        const int width = resident[i]->rows();
        const TestTensor x(target, random.activations(rows, cols), cols);
        const Array<float> norm(target, std::vector<float>(cols, 1));
        const TestActivations workspace(target, rows, cols);
        const Normed input{x, {norm.data(), 1e-5F}, workspace};
        const auto run = [&, gated = gated](const Matrix& w, bool& exactly) {
          const TestTensor out(target, rows, width);
          const TestActivations hidden(target, rows, width);
          target.begin(fmt::format("matrix {}, {} rows in {}", i, rows, name_of(phase)));
          target.set_phase(phase);
          if (gated) {
            device.run(NormGatedGemmOp{input, w, hidden});
          } else {
            device.run(NormGemmOp{input, w, out});
            device.run(RmsNormOp{input});
            device.run(GemmOp{workspace, w, out, Write::kAdd});
          }
          if (&w != resident[i].get()) exactly = expect_path(target, options, rows);
          return gated ? hidden.read() : out.read();
        };
        bool exactly = false;
        const std::vector<float> got = run(*offloaded[i], exactly);
        expect_like(target, got, run(*resident[i], exactly), width, exactly);
      }
    });
  };
  for_each_target("offloaded matrices", test, Where::kGpus);
}

TEST_CASE("offloaded matrices of every type keep their bits" * doctest::test_suite("offload")) {
  std::vector<Dense> shapes;
  for (const TypeTraits& traits : kTensorTypes)
    shapes.push_back({{traits.type}, 72, traits.block_weights == 256 ? 512 : 320});
  check(shapes, kGpuOnly);
}

TEST_CASE("the link and the CPU share a matrix" * doctest::test_suite("offload")) {
  const std::vector<Dense> shapes = {{{Q4_K}, 1000, 512},
                                     {{Q4_K, Q4_K, Q6_K}, 272, 256},
                                     {{Q8_0, Q8_0}, 40, 160},
                                     {{Q4_K, Q4_K}, 616, 256, true},
                                     {{Q4_K, Q5_K}, 256, 256, true},
                                     {{F16, F16}, 288, 96, true}};
  for (const OffloadOptions& options : {kGpuOnly, kHalves, kUnpinned}) check(shapes, options);
}

TEST_CASE("an offloaded embedding keeps its bits" * doctest::test_suite("offload")) {
  Random random(2);
  const RandomMatrix stored(random, Q6_K, 300, 512);
  const auto test = [&](Target& target) {
    const auto offload = target.device().open_offload(kGpuOnly);
    const Array<Token> tokens(target, {0, 299, 17});
    const auto embed = [&](const Matrix& table) {
      const TestTensor out(target, 3, 512);
      target.device().run(EmbedOp{table, tokens.data(), nullptr, 1, out});
      return out.read();
    };
    const std::array parts{stored.host()};
    target.expect(same_bits(embed(*offload->load_embedding(parts)),
                            embed(*target.device().load_matrix(parts))),
                  "offloading changed the bits");
  };
  for_each_target("an offloaded embedding", test, Where::kGpus);
}

// Several layers of experts, each both resident and offloaded.
class Layers {
 public:
  static constexpr ExpertShape kShape{32, 4, 256, 96};

  Layers(Target& target, const OffloadOptions& options, int slots)
      : target_(target), options_(options), offload_(target.device().open_offload(options)) {
    size_t vram = 0, staging = 0;
    for (const auto [gate, up, down] :
         {std::array{Q4_K, Q4_K, Q8_0}, std::array{IQ2_XXS, Q3_K, Q4_0},
          std::array{F16, F16, F16}}) {
      std::vector<RandomMatrix> stored;
      stored.reserve(size_t{3} * kShape.count);
      const auto add = [&](TensorType type, int rows, int cols) {
        return stored.emplace_back(random_, type, rows, cols).host();
      };
      std::vector<HostExpert> experts(kShape.count);
      for (HostExpert& expert : experts)
        expert = {add(gate, 96, 256), add(up, 96, 256), add(down, 256, 96)};
      resident_.push_back(target.device().load_experts(experts, kShape.top_k, {}));
      offloaded_.push_back(offload_->load_experts(experts, kShape.top_k, {}));
      vram += resident_.back()->bytes() / kShape.count * slots;
      staging = std::max(staging, offloaded_.back()->bytes());
    }
    target.device().reserve(kMaxRows);
    offload_->reserve(kDecodeRows, vram + staging);
  }

  ExpertCacheCounts counts() const { return offload_->counts(); }

  // One pass, in which each pair's expert is one of the `among` from `first` on.
  void check(Phase phase, int rows, int first = 0, int among = kShape.count) {
    std::vector<int32_t> experts(static_cast<size_t>(rows) * kShape.top_k);
    std::ranges::generate(experts, [&] { return first + random_.below(among); });
    const Array<int32_t> chosen(target_, experts);
    const Array<float> weights(target_, std::vector(experts.size(), 0.5F));
    const TestTensor x(target_, random_.activations(rows, 256), 256);
    const TestActivations input(target_, rows, 256);
    target_.device().run(ToActivationsOp{x, input});
    bool exactly = false;
    const auto run = [&](const std::vector<std::unique_ptr<Experts>>& layers) {
      const TestTensor out(target_, rows * static_cast<int>(layers.size()), 256);
      target_.begin(fmt::format("experts, {} rows in {}", rows, name_of(phase)));
      target_.set_phase(phase);
      for (size_t i = 0; i < layers.size(); ++i)
        target_.device().run(MoeExpertsOp{{.workspace = input},
                                          *layers[i],
                                          {chosen.data(), weights.data(), rows, kShape.top_k},
                                          {out.data() + i * rows * 256, rows, 256}});
      if (&layers == &offloaded_) exactly = expect_path(target_, options_, rows);
      return out.read();
    };
    const std::vector<float> got = run(offloaded_);
    expect_like(target_, got, run(resident_), 256, exactly);
  }

 private:
  Target& target_;
  OffloadOptions options_;
  Random random_{3};
  std::unique_ptr<Offload> offload_;
  std::vector<std::unique_ptr<Experts>> resident_, offloaded_;
};

TEST_CASE("offloaded experts are cached, fetched, streamed or left to the CPU" *
          doctest::test_suite("offload")) {
  const auto test = [](Target& target) {
    for (const OffloadOptions& options : {kGpuOnly, kHalves, kUnpinned}) {
      for (const int slots : {0, 9, Layers::kShape.count}) {
        Layers layers(target, options, slots);
        for_each_pass([&](Phase phase, int rows) { layers.check(phase, rows); });
        for_each_pass([&](Phase phase, int rows) { layers.check(phase, rows); });
      }
    }
  };
  for_each_target("offloaded experts", test, Where::kGpus);
}

TEST_CASE("the expert cache follows the experts in use" * doctest::test_suite("offload")) {
  const auto test = [](Target& target) {
    Layers layers(target, kHalves, 8);
    for (const int first : {20, 10}) {
      for (int step = 0; step < 60; ++step) layers.check(Phase::kDecode, 1, first, 6);
      const ExpertCacheCounts before = layers.counts();
      for (int step = 0; step < 10; ++step) layers.check(Phase::kDecode, 1, first, 6);
      target.expect(before.misses > 0 && layers.counts().misses == before.misses &&
                        layers.counts().hits > before.hits,
                    fmt::format("{} misses remain", layers.counts().misses - before.misses));
    }
  };
  for_each_target("a change of topic", test, Where::kGpus);
}

TEST_CASE("the link's share grows with the rows that the CPU would multiply") {
  const HostRates rates{.link = 25, .cpu_read = 75, .cpu_multiply = 300};
  CHECK(rates.link_share({}, 1) == doctest::Approx(0.25));
  CHECK(rates.link_share({}, 12) == doctest::Approx(0.5));
  CHECK(rates.link_share({8, 128}, 12) == doctest::Approx(0.25));  // Few rows share an expert.
  CHECK(HostRates{.cpu_read = 75, .cpu_multiply = 300}.link_share({}, 1) == 0);

  CHECK(rates.min_streamed_rows({}, 1000) == 36);
  CHECK(rates.min_streamed_rows({8, 128}, 1000) == doctest::Approx(16 * 36).epsilon(0.01));
  CHECK(rates.min_streamed_rows({8, 128}, 257) == 257);
  CHECK(HostRates{.link = 1}.min_streamed_rows({8, 128}, 257) == 22);
}

}  // namespace
}  // namespace tessera::test
