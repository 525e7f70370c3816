// How Gemma 4 is read, and its early exit. test_gemma4.py compares its results with transformers'.
#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>

#include "models/family.h"
#include "runtime/load.h"
#include "tests/models/tiny_gemma4.h"

namespace tessera::test {
namespace {

using doctest::Contains;
using nlohmann::json;

TEST_CASE("gemma4: a layer without a KV cache shares the last one of its kind") {
  const TinyGemma model;
  const ModelFiles files = model.save();
  WeightSet weights(files);
  const ModelShape shape = read_family(Settings(files), weights)->shape();
  CHECK(shape.attention == std::vector<HeadShape>{{2, 1, 64, 24}, {2, 1, 128}});
  CHECK(shape.layers.at(4).reads_layer == 2);
  CHECK(shape.layers.at(5).reads_layer == 3);
  CHECK(shape.last_layer_with_state() == 3);
}

TEST_CASE("gemma4: settings that would be computed wrongly are refused by name") {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"hidden_activation": "gelu"})", "hidden_activation is \"gelu\""},
      {R"({"use_bidirectional_attention": "all"})", "use_bidirectional_attention lets"},
      {R"({"layer_types": ["sliding_attention"]})", "layer_types has no entry for layer 1"},
      {R"({"layer_types": ["chunked_attention"]})", "\"chunked_attention\""},
      {R"({"num_kv_shared_layers": 5})", "leaves layer 1 with no cache"},
      {R"({"num_kv_shared_layers": 99})", "leaves layer 0 with no cache"},
      {R"({"num_kv_shared_layers": 0})", "layers.4.self_attn.k_norm.weight\" is missing"},
      {R"({"attention_k_eq_v": true})", "layers.1.self_attn.v_proj.weight\" belongs"},
      {R"({"num_key_value_heads": 3})", "does not divide"},
      {R"({"sliding_window": null})", "sliding_window is missing"},
      {R"({"rope_parameters": null})", "rope_parameters.sliding_attention is missing"},
      {R"({"rope_parameters": {"full_attention": {"rope_type": "default"}}})", "part of each head"},
      {R"({"enable_moe_block": true})", "num_experts is missing"},
  };
  for (const auto& [patch, cause] : cases) {
    TinyGemma model;
    model.config["text_config"].merge_patch(json::parse(patch));
    CHECK(refusal_of([&] { summarise_model(model.save()); }) == Contains(cause));
  }
}

// A step that needs no logits, then one with a span that needs none between two that do.
std::pair<std::vector<float>, int64_t> logits_and_tiles(const std::string& device, bool early_exit,
                                                        const std::string& kernels = "auto") {
  const auto runner = load_model(TinyGemma().save(), {.device = device,
                                                      .kernels = kernels,
                                                      .threads = 1,
                                                      .pool_tokens = 512,
                                                      .slots = 3,
                                                      .step_tokens = 128,
                                                      .early_exit = early_exit})
                          .runner;
  std::vector<Token> text(100);
  std::iota(text.begin(), text.end(), 7);
  const std::vector<int32_t> pages[] = {{2, 0}, {3}, {1}};
  const auto span = [&](int slot, int position, int tokens, bool sample) {
    return StepSpan{.slot = slot,
                    .position = position,
                    .tokens = std::span(text).subspan(slot + position, tokens),
                    .pages = pages[slot],
                    .sample = sample,
                    .keep_logits = sample,
                    .window_pages = pages[slot]};
  };
  for (int slot = 0; slot < 3; ++slot) runner->start(slot, {}, {});
  runner->launch(std::vector{span(0, 0, 50, false)});
  const int64_t tiles = runner->collect().tiles.visited;
  runner->launch(std::vector{span(0, 50, 40, true), span(1, 0, 9, false), span(2, 0, 33, true)});
  const StepResult last = runner->collect();
  return {last.logits, tiles + last.tiles.visited};
}

TEST_CASE("gemma4: prefill's early exit after the last layer with a KV cache changes no logit") {
  for (const std::string& device : device_names()) {
    CAPTURE(device);
    const auto [whole, all_tiles] = logits_and_tiles(device, false);
    const auto [early, fewer_tiles] = logits_and_tiles(device, true);
    CHECK(fewer_tiles < all_tiles);
    REQUIRE(whole.size() == size_t{2} * TinyModel::kVocab);
    REQUIRE(early.size() == whole.size());
    // After the exit rows are decoded, and a GPU's kernels round their activations to f16.
    const float rounding = device == "cpu" ? 1e-3F : 0.1F;
    CHECK(std::ranges::equal(early, whole,
                             [&](float a, float b) { return std::abs(a - b) < rounding; }));
  }
}

TEST_CASE("gemma4: where both phases have the same arithmetic, that changes no bit") {
  CHECK(logits_and_tiles("cpu", true, "scalar").first ==
        logits_and_tiles("cpu", false, "scalar").first);
}

}  // namespace
}  // namespace tessera::test
