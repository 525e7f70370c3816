// The memory that sliding windows and recurrent state get beside the KV cache.
#include "runtime/memory/sizing.h"

#include <doctest/doctest.h>

#include <stdexcept>

#include "runtime/decode_buckets.h"

namespace tessera {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kGiB = size_t{1} << 30;

ModelShape gemma4_31b() {
  ModelShape shape{
      .vocab = 262144, .context = 262144, .attention = {{32, 16, 256, 1024}, {32, 4, 512}}};
  for (int layer = 0; layer < 60; ++layer)
    shape.layers.push_back({.attention = layer % 6 == 5 ? 1 : 0});
  return shape;
}

RunnerLimits fitted(const ModelShape& shape, const RunnerOptions& options, size_t free) {
  return fit_pool(wanted_limits(shape, options, true), shape, options,
                  {{.device = "card", .gpu = true, .free = free}});
}

TEST_CASE("each layer's bytes go to the pool for its kind of cache") {
  CHECK(cache_bytes(gemma4_31b()).page == size_t{80} * 1024 * kPageTokens);
  CHECK(cache_bytes(gemma4_31b()).window_page == 50 * kMiB);

  const ModelShape shape{
      .attention = {{64, 1, 512, 128}},
      .layers = {
          {.values_are_keys = true, .compressed = {{4, 512}, {128, 128}}, .state_bytes = 1000},
          {.reads_layer = 0},
          {.attention = std::nullopt, .state_bytes = 256}}};
  const CacheBytes bytes = cache_bytes(shape, {.keys = TensorType::Q8_0});
  CHECK(bytes.window_page == size_t{kPageTokens} * 1024);
  CHECK(bytes.page == 16 * 1024 + 256);
  CHECK(bytes.state == 1024 + 256);
}

TEST_CASE("by default, windows fit any card and leave memory for the KV cache") {
  const ModelShape shape = gemma4_31b();
  const CacheBytes bytes = cache_bytes(shape);
  for (const size_t free : {3 * kGiB, 5 * kGiB, 12 * kGiB, 58 * kGiB}) {
    CAPTURE(free);
    const RunnerLimits limits = fitted(shape, {}, free);
    const size_t windows = limits.retention.window_pages * bytes.window_page;
    CHECK(windows + limits.pages * bytes.page <= free);
    CHECK(windows < free * 2 / 3);
    CHECK(limits.retention.window_pages >= live_window_pages(1024, limits));
    CHECK(limits.busy_step_tokens <= limits.step_tokens);
  }
  CHECK(fitted(shape, {}, 3 * kGiB).slots == 1);
  CHECK(fitted(shape, {}, 3 * kGiB).step_tokens == 512);
  CHECK(fitted(shape, {}, 58 * kGiB).step_tokens == 4096);
}

TEST_CASE("the KV cache leaves VRAM for each bucket's decode graph") {
  const ModelShape shape{
      .context = 32768, .attention = {{32, 8, 128}}, .layers = std::vector<LayerShape>(36)};
  const auto cache_with = [&](int slots) {
    return fitted(shape, {.slots = slots, .fit_target_mib = 0}, 2 * kGiB).pages *
           cache_bytes(shape).page;
  };
  CHECK(cache_with(32) > kGiB);
  CHECK(cache_with(256) == cache_with(32));
  CHECK(cache_with(1024) < cache_with(32));
  CHECK(cache_with(1024) + Buckets({.slots = 1024}, false).all().size() * (4 * kMiB) < 2 * kGiB);
}

TEST_CASE("buckets are exact for a few rows, then coarser, and end at the slots") {
  CHECK(Buckets({.slots = 3}, false).all() == std::vector{1, 2, 3});
  CHECK(Buckets({.slots = 100}, false).all() ==
        std::vector{1, 2, 3, 4, 5, 6, 7, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 100});
  CHECK(Buckets({.slots = 8, .step_tokens = 512, .max_drafts = 7}, true).all() ==
        std::vector{2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40});
  CHECK(Buckets({.slots = 8, .step_tokens = 512}, true).all().empty());
}

TEST_CASE(
    "-c counts appended tokens, and slots that were asked for get their windows or a refusal") {
  const RunnerOptions options{.pool_tokens = 8192, .slots = 8, .step_tokens = 1024};
  const RunnerLimits limits = fitted(gemma4_31b(), options, 12 * kGiB);
  CHECK(limits.pages * kPageTokens == 8192);
  CHECK(limits.slots == 8);
  CHECK(limits.step_tokens == 1024);
  CHECK_THROWS_WITH_AS(fitted(gemma4_31b(), options, 5 * kGiB),
                       doctest::Contains("windows and state for -np 8"), std::runtime_error);
}

TEST_CASE("a model may have no full-attention layer") {
  const ModelShape shape{.vocab = 100,
                         .context = 4096,
                         .attention = {{4, 4, 64}},
                         .layers = {{.attention = std::nullopt, .state_bytes = 150 * kMiB}}};
  const RunnerLimits limits = fitted(shape, {}, 8 * kGiB);
  CHECK(limits.context == 4096);
  CHECK(limits.retention.checkpoint_slots == 17);
  CHECK(limits.slots == 5);
}

TEST_CASE("checkpoints keep to their share, or to the budget that was given") {
  ModelShape shape{.vocab = 248320, .context = 262144, .attention = {{24, 4, 256}}};  // The 27B.
  for (int layer = 1; layer <= 64; ++layer)
    shape.layers.push_back(layer % 4 == 0
                               ? LayerShape{}
                               : LayerShape{.attention = std::nullopt, .state_bytes = 3200 << 10});
  const size_t free = 6400 * kMiB;  // What its weights leave of a 24 GB card.
  const auto checkpoints = [&](const RunnerOptions& options) {
    return fitted(shape, options, free).retention.checkpoint_slots;
  };
  const RunnerLimits limits = fitted(shape, {}, free);
  CHECK(limits.slots == 4);
  CHECK(limits.retention.checkpoint_slots == 13);
  const int with_all_vram = fitted(shape, {.fit_target_mib = 0}, free).pages;
  CHECK(with_all_vram * kPageTokens > 50000);
  CHECK((with_all_vram - limits.pages) * cache_bytes(shape).page == kGiB);  // The desktop's.
  CHECK(checkpoints({.slots = 1}) == 8);
  CHECK(checkpoints({.slots = 2, .checkpoints_per_slot = 3}) == 6);
  CHECK(checkpoints({.slots = 2, .checkpoints_per_slot = 32}) == 13);
  CHECK(checkpoints({.checkpoints_per_slot = 0}) == 2);
  CHECK(checkpoints({.slots = 1, .checkpoint_mib = 3149}) == 20);
  CHECK(checkpoints({.slots = 1, .checkpoints_per_slot = 4, .checkpoint_mib = 3149}) == 4);
  CHECK_THROWS_WITH(checkpoints({.checkpoint_mib = 299}),
                    doctest::Contains("must be at least 300"));
  CHECK_THROWS_WITH(checkpoints({.checkpoint_mib = 9000}), doctest::Contains("does not fit"));
}

TEST_CASE("a vision encoder's memory comes off the cache, and a step holds a whole tile") {
  const ModelShape shape = gemma4_31b();
  const RunnerOptions options{.vision = {.bidirectional_tokens = 1120, .reserved_bytes = 2 * kGiB}};
  CHECK(fitted(shape, options, 60 * kGiB).pages == fitted(shape, {}, 58 * kGiB).pages);
  CHECK(fitted(shape, options, 6 * kGiB).step_tokens >= 1120);
  CHECK(fitted(shape, {.step_tokens = 64, .vision = options.vision}, 60 * kGiB).step_tokens ==
        1120);
  CHECK_THROWS_WITH(fitted(shape, options, 2 * kGiB), doctest::Contains("the vision encoder 2"));
}

TEST_CASE("a model that pools gets many slots, no drafts, and only the pages of two steps") {
  ModelShape shape{.vocab = 30000,
                   .context = 512,
                   .attention = {{16, 16, 64}},
                   .layers = {{}},
                   .pooler = {Task::kEmbed, Pooling::kMean, 1024, true}};
  const RunnerLimits limits = fitted(shape, {}, 70 * kGiB);
  CHECK(limits.slots == 256);
  CHECK(limits.step_tokens == 8192);
  CHECK(limits.max_drafts == 0);
  CHECK(limits.pages == 512);
  CHECK(fitted(shape, {.pool_tokens = 256}, 70 * kGiB).context == 256);

  shape.context = 8192;
  const RunnerLimits on_cpu = wanted_limits(shape, {}, false);
  CHECK(on_cpu.step_tokens == 8192);
  CHECK(on_cpu.busy_step_tokens == 512);
}

}  // namespace
}  // namespace tessera
